//! Assertions for capture code and tests. Like `debug_assert!`, each is checked only if the crate that
//! uses it has debug assertions on, and does not evaluate its arguments otherwise.

/// In a debug build, panics with the error of a call that returns one.
#[doc(hidden)]
#[macro_export]
macro_rules! __debug_expect {
    ($result:expr) => {
        if ::core::cfg!(debug_assertions) {
            if let ::core::result::Result::Err(error) = $result {
                ::core::panic!("assertion failed: {error}");
            }
        }
    };
}

/// Asserts that a [`Stream`](crate::Stream) is capturing. Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_capturing {
    ($stream:expr $(,)?) => {
        ::core::debug_assert!(
            $stream.is_capturing().unwrap(),
            "assertion failed: `{}` is not capturing",
            ::core::stringify!($stream),
        )
    };
}

/// Asserts that a [`Stream`](crate::Stream) is not capturing. Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_not_capturing {
    ($stream:expr $(,)?) => {
        ::core::debug_assert!(
            !$stream.is_capturing().unwrap(),
            "assertion failed: `{}` is capturing",
            ::core::stringify!($stream),
        )
    };
}

/// Asserts that a [`Buffer`](crate::Buffer) is in a [`Pool`](crate::Pool). Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_in_pool {
    ($buffer:expr, $pool:expr $(,)?) => {
        if ::core::cfg!(debug_assertions) {
            let (buffer, pool): (&$crate::Buffer, &$crate::Pool) = (&$buffer, &$pool);
            ::core::assert!(
                pool.contains(buffer),
                "assertion failed: {buffer:?} is not in {pool:?}"
            );
        }
    };
}

/// Asserts that a [`Graph`](crate::Graph) pins a [`Buffer`](crate::Buffer). Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_pins {
    ($graph:expr, $buffer:expr $(,)?) => {
        if ::core::cfg!(debug_assertions) {
            let (graph, buffer): (&$crate::Graph, &$crate::Buffer) = (&$graph, &$buffer);
            ::core::assert!(
                graph.is_pinning(buffer),
                "assertion failed: {graph:?} does not pin {buffer:?}"
            );
        }
    };
}

/// Asserts that the audit has read all of a [`Graph`](crate::Graph), and has no warning or error.
/// Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_clean {
    ($graph:expr $(,)?) => {
        if ::core::cfg!(debug_assertions) {
            let graph: &$crate::Graph = &$graph;
            let audit = graph.audit();
            ::core::assert!(
                audit.is_clean() && audit.coverage == $crate::report::Coverage::Complete,
                "assertion failed: {audit}"
            );
        }
    };
}

/// Asserts that [`Capture::check`](crate::Capture::check) passes: each block that the capture has left live
/// so far is claimed. Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_accounted {
    ($capture:expr $(,)?) => {
        $crate::__debug_expect!($capture.check())
    };
}

/// Asserts that [`Allocator::verify`](crate::Allocator::verify) passes: nothing has overrun a block, or read
/// a freed one. Compiled out in release builds.
#[macro_export]
macro_rules! debug_assert_intact {
    ($allocator:expr $(,)?) => {
        $crate::__debug_expect!($allocator.verify())
    };
}

/// Calls a closure in a [leak scope](crate::Allocator::leak_scope), and gives its value. A release build
/// only calls the closure.
///
/// ```
/// # let alloc = graphpool::Allocator::for_device(0)?;
/// # let stream = alloc.device().new_stream()?;
/// graphpool::debug_assert_no_leaks!(alloc, || alloc.allocate(4096, &stream)?.fill(&stream, 0))?;
/// # Ok::<(), graphpool::Error>(())
/// ```
#[macro_export]
macro_rules! debug_assert_no_leaks {
    ($allocator:expr, $closure:expr $(,)?) => {{
        fn call<T>(closure: impl ::core::ops::FnOnce() -> T) -> T {
            closure()
        }
        let body = $closure;
        if ::core::cfg!(debug_assertions) {
            match $allocator.leak_scope(|| ::core::result::Result::Ok(call(body))) {
                ::core::result::Result::Ok(value) => value,
                ::core::result::Result::Err(error) => ::core::panic!("assertion failed: {error}"),
            }
        } else {
            call(body)
        }
    }};
}
