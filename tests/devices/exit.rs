//! A process that ends with handles in a static and in thread-locals, while other threads are dropping theirs.

use std::any::Any;
use std::cell::Cell;
use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use graphpool::history::Level;
use graphpool::{Allocator, Buffer, Device, GraphTree, HostOptions, Result};

use crate::rig::*;

/// The first argument of the suite's own program, when it is to be the process that ends.
pub const CHILD: &str = "--exit-with-handles";

/// One of everything, with the last handle to their allocator.
struct Handles {
    place: &'static str,
    owned: Option<Box<dyn Any + Send>>,
    device: Device,
}

static IN_STATIC: Mutex<Option<Handles>> = Mutex::new(None);
thread_local!(static IN_THREAD: Cell<Option<Handles>> = const { Cell::new(None) });

impl Handles {
    fn new(device: &Device, place: &'static str) -> Result<Self> {
        let (alloc, stream) = (Allocator::new(device), device.new_stream()?);
        alloc.set_history(Level::Stacks);
        let filled = || {
            alloc.allocate(KIB, &stream).and_then(|block| block.fill(&stream, 1).map(|()| block))
        };
        let (block, mut tree) = (filled()?, GraphTree::new(&alloc));
        block.address_on(&device.per_thread_stream())?;
        let (graph, output) = alloc.private_pool().capture(&stream, |_| filled())?;
        graph.replay(&stream)?;
        for _ in 0..3 {
            tree.run(0, &stream, None::<Buffer>, |_| Ok(vec![filled()?]))?;
        }
        let owned = Box::new((alloc, graph, tree, output, block, stream));
        Ok(Self { place, owned: Some(owned), device: device.clone() })
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.owned = None;
        // A GPU's driver may have shut down by now, and then nothing can be released.
        let left = self.device.host_control().map_or(0, |host| host.mapped_bytes());
        println!("dropped {}, leaving {left} bytes", self.place);
    }
}

/// Returns to `main` or calls `exit`, as the next arguments say.
pub fn child(device: &str, ending: &str) -> Result<()> {
    extern "C" fn drop_static() {
        IN_STATIC.lock().unwrap().take();
    }
    // SAFETY: the handler lasts as long as the program. Registered before the driver has loaded, it runs
    // after the driver's own, as the destructor of a C++ static would.
    assert_eq!(unsafe { libc::atexit(drop_static) }, 0);

    let open = || {
        if device == "host" { Ok(Device::host(HostOptions::default())) } else { Device::cuda(0) }
    };
    *IN_STATIC.lock().unwrap() = Some(Handles::new(&open()?, "a static")?);
    IN_THREAD.set(Some(Handles::new(&open()?, "a thread-local")?));

    // These threads never end. A request may fail once the driver has shut down.
    let (alloc, (started, running)) = (Allocator::new(&open()?), mpsc::channel());
    alloc.set_checks(graphpool::Checks::Audit);
    alloc.set_history(Level::Stacks);
    let shared = alloc.allocate(KIB, &alloc.device().new_stream()?)?;
    for _ in 0..3 {
        let (alloc, shared, started) = (alloc.clone(), shared.downgrade(), started.clone());
        let stream = alloc.device().new_stream()?;
        std::thread::spawn(move || {
            let churn = || drop((alloc.allocate(KIB, &stream), shared.upgrade()));
            churn();
            started.send(()).unwrap();
            loop {
                churn();
            }
        });
    }
    assert_eq!(running.iter().take(3).count(), 3);
    if ending == "exit" { std::process::exit(0) } else { Ok(()) }
}

suite! {
    fn handles_can_be_dropped_as_the_process_exits(rig: &Rig) {
        for ending in ["return", "exit"].repeat(2) {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([CHILD, rig.device.name(), ending]).stdout(Stdio::piped()).stderr(Stdio::piped());
            let (mut child, deadline) = (command.spawn().unwrap(), Instant::now() + Duration::from_secs(120));
            while child.try_wait().unwrap().is_none() {
                if Instant::now() > deadline {
                    child.kill().unwrap();
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
            let expected = "dropped a thread-local, leaving 0 bytes\ndropped a static, leaving 0 bytes\n";
            assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
        }
    }
}
