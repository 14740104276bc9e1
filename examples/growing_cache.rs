//! A cache that takes memory only as it fills, under graphs that stay valid as it grows. It then shrinks, and the
//! graphs that need the lost rows are refused until those are back.

mod ops;

use graphpool::{Allocator, Error, GraphSet, GrowableBuffer, Result, Stream};
use ops::{Matrix, Ops, ensure};

const MIB: usize = 1 << 20;
const WIDTH: usize = 1024;
const ROW_BYTES: usize = WIDTH * size_of::<f32>();
/// The cache grows by this many rows at a time, which is 2 MiB.
const BUCKET: usize = 512;
const MOST_ROWS: usize = 8 * BUCKET;

struct Cache {
    rows: GrowableBuffer,
    stream: Stream,
}

impl Cache {
    fn len(&self) -> usize {
        self.rows.len() / ROW_BYTES
    }

    /// Drops rows from the end, or adds those that are missing.
    fn set_len(&mut self, len: usize) -> Result<()> {
        let kept = self.len().min(len);
        self.rows.resize(len * ROW_BYTES, &self.stream)?;
        let new: Vec<f32> = (kept * WIDTH..len * WIDTH).map(value_at).collect();
        self.rows.view(kept * ROW_BYTES..len * ROW_BYTES)?.write(&self.stream, &new)
    }

    fn first(&self, rows: usize) -> Result<Matrix> {
        Ok(Matrix::new(self.rows.view(0..rows * ROW_BYTES)?, WIDTH as u64))
    }
}

/// Small whole numbers, so that their sums are exact in any order.
fn value_at(index: usize) -> f32 {
    (index % 7) as f32
}

/// Replays the graph that adds up the first `rows`, and checks its result.
fn check_sums(graphs: &GraphSet<usize, Matrix>, rows: usize, stream: &Stream) -> Result<()> {
    let sums = graphs.replay(&rows, stream)?.data.read::<f32>(stream)?;
    let expected =
        (0..WIDTH).map(|column| (0..rows).map(|row| value_at(row * WIDTH + column)).sum::<f32>());
    ensure(sums.into_iter().eq(expected), "a replay has given the wrong sums")
}

fn main() -> Result<()> {
    let alloc = Allocator::for_device(0)?;
    ops::announce(alloc.device());
    grow_and_shrink(&alloc)?;
    alloc.trim()?;
    ensure(alloc.stats().reserved_bytes == 0, "some memory has outlived the cache")
}

fn grow_and_shrink(alloc: &Allocator) -> Result<()> {
    let stream = alloc.device().new_stream()?;
    let ops = Ops::new(alloc, &stream)?;
    let ones = alloc.allocate(MOST_ROWS * size_of::<f32>(), &stream)?;
    ones.write(&stream, &[1.0f32; MOST_ROWS])?;

    let before = alloc.default_pool_stats().reserved_bytes;
    let check_reserved = |cache: &Cache| {
        let reserved = (alloc.default_pool_stats().reserved_bytes - before) as usize;
        println!("{:4} rows take {:2} MiB.", cache.len(), reserved / MIB);
        // A guard can take one page more.
        ensure(reserved <= cache.rows.len() + 2 * MIB, "the cache has reserved more than it uses")
    };
    let mut cache =
        Cache { rows: alloc.allocate_growable(0, 16 << 30, &stream)?, stream: stream.clone() };
    println!("The cache can grow to {} GiB.", cache.rows.max_len() >> 30);

    let mut graphs = GraphSet::new(alloc.private_pool());
    for rows in (BUCKET..=MOST_ROWS).step_by(BUCKET) {
        cache.set_len(rows)?;
        check_reserved(&cache)?;
        let weights = Matrix::new(ones.view(0..rows * size_of::<f32>())?, rows as u64);
        graphs.capture(rows, &stream, |_| ops.matmul(&weights, &cache.first(rows)?))?;
        // The first graph is as good as it was, however much the cache has grown since.
        check_sums(&graphs, BUCKET, &stream)?;
        check_sums(&graphs, rows, &stream)?;
    }

    println!("\nThe cache shrinks.");
    cache.set_len(2 * BUCKET)?;
    check_reserved(&cache)?;
    check_sums(&graphs, 2 * BUCKET, &stream)?;
    match graphs.replay(&MOST_ROWS, &stream) {
        Err(error @ Error::Shrunk { .. }) => println!("The longest graph is refused:\n{error}\n"),
        _ => return Err(Error::other("a graph was allowed beyond the cache's end")),
    }

    cache.set_len(MOST_ROWS)?;
    check_reserved(&cache)?;
    check_sums(&graphs, MOST_ROWS, &stream)?;
    println!("With its rows back, the same graph gives the right sums again.");
    alloc.verify()
}
