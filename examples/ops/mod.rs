//! A toy framework: a few operations on `f32` matrices, most of which allocate their result.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "each example uses some of the operations")]

use graphpool::{
    Allocator, Buffer, Claims, DeviceError, HostMemory, Kernel, Outputs, Result, Stream,
};

const PTX: &str = include_str!("../../cuda/samples.ptx");

#[derive(Clone)]
pub struct Matrix {
    pub data: Buffer,
    pub rows: u64,
    columns: u64,
}

impl Matrix {
    pub fn new(data: Buffer, columns: u64) -> Self {
        Self { rows: (data.len() / size_of::<f32>()) as u64 / columns, columns, data }
    }

    fn count(&self) -> u64 {
        self.rows * self.columns
    }
}

/// This is all that a framework's tensor needs in order to be returned from a capture.
impl Outputs for Matrix {
    fn claim(&self, claims: &mut Claims) {
        self.data.claim(claims);
    }
}

pub struct Ops {
    alloc: Allocator,
    stream: Stream,
    matmul: Kernel,
    relu: Kernel,
    relu_gradient: Kernel,
    transpose: Kernel,
    add: Kernel,
}

impl Ops {
    pub fn new(alloc: &Allocator, stream: &Stream) -> Result<Self> {
        Ok(Self {
            alloc: alloc.clone(),
            stream: stream.clone(),
            matmul: Kernel::load(alloc.device(), PTX, "matmul", host_matmul)?,
            relu: Kernel::load(alloc.device(), PTX, "relu", host_relu)?,
            relu_gradient: Kernel::load(alloc.device(), PTX, "relu_gradient", host_relu_gradient)?,
            transpose: Kernel::load(alloc.device(), PTX, "transpose", host_transpose)?,
            add: Kernel::load(alloc.device(), PTX, "add", host_add)?,
        })
    }

    #[track_caller]
    pub fn empty(&self, rows: u64, columns: u64) -> Result<Matrix> {
        let data =
            self.alloc.allocate((rows * columns) as usize * size_of::<f32>(), &self.stream)?;
        Ok(Matrix { data, rows, columns })
    }

    /// Fills `x` with small values that depend on `seed`.
    pub fn randomize(&self, x: &Matrix, seed: u64) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let values: Vec<f32> = (0..x.rows * x.columns).map(|_| (rng.f32() - 0.5) / 4.0).collect();
        x.data.write(&self.stream, &values)
    }

    pub fn matmul(&self, x: &Matrix, w: &Matrix) -> Result<Matrix> {
        assert_eq!(x.columns, w.rows);
        self.apply(
            &self.matmul,
            self.empty(x.rows, w.columns)?,
            &[x, w],
            &[x.rows, w.rows, w.columns],
        )
    }

    pub fn relu(&self, x: &Matrix) -> Result<Matrix> {
        self.apply(&self.relu, self.empty(x.rows, x.columns)?, &[x], &[x.count()])
    }

    pub fn relu_gradient(&self, gradient: &Matrix, x: &Matrix) -> Result<Matrix> {
        assert_eq!(gradient.count(), x.count());
        self.apply(
            &self.relu_gradient,
            self.empty(x.rows, x.columns)?,
            &[gradient, x],
            &[x.count()],
        )
    }

    pub fn transpose(&self, x: &Matrix) -> Result<Matrix> {
        self.apply(&self.transpose, self.empty(x.columns, x.rows)?, &[x], &[x.rows, x.columns])
    }

    /// `a + scale * b`
    pub fn add(&self, a: &Matrix, scale: f32, b: &Matrix) -> Result<Matrix> {
        self.add_into(self.empty(a.rows, a.columns)?, a, scale, b)
    }

    /// `a += scale * b`
    pub fn update(&self, a: &Matrix, scale: f32, b: &Matrix) -> Result<()> {
        self.add_into(a.clone(), a, scale, b).map(drop)
    }

    /// [`relu`](Self::relu) on bare addresses, for planting bugs. They must at least be mapped.
    pub fn relu_unchecked(&self, y: u64, x: u64, count: u64) -> Result<()> {
        // SAFETY: these are the kernel's parameters.
        unsafe { self.relu.launch(&self.stream, count as u32, &[y, x, count]) }
    }

    /// [`transpose`](Self::transpose), likewise.
    pub fn transpose_unchecked(&self, y: u64, x: u64, rows: u64, columns: u64) -> Result<()> {
        // SAFETY: as above.
        unsafe {
            self.transpose.launch(&self.stream, (rows * columns) as u32, &[y, x, rows, columns])
        }
    }

    fn add_into(&self, y: Matrix, a: &Matrix, scale: f32, b: &Matrix) -> Result<Matrix> {
        assert_eq!((a.rows, a.columns), (b.rows, b.columns));
        self.apply(&self.add, y, &[a, b], &[a.count(), scale.to_bits().into()])
    }

    fn apply(
        &self,
        kernel: &Kernel,
        y: Matrix,
        inputs: &[&Matrix],
        sizes: &[u64],
    ) -> Result<Matrix> {
        let matrices = std::iter::once(&y).chain(inputs.iter().copied());
        let mut words =
            matrices.map(|x| x.data.address_on(&self.stream)).collect::<Result<Vec<_>>>()?;
        words.extend(sizes);
        // SAFETY: each kernel takes its result, its inputs and then their sizes.
        unsafe { kernel.launch(&self.stream, (y.rows * y.columns) as u32, &words) }?;
        Ok(y)
    }
}

fn host_matmul(memory: &mut HostMemory, words: &[u64]) -> Result<(), DeviceError> {
    let [rows, inputs, outputs] = [3, 4, 5].map(|i| words[i] as usize);
    let x = memory.read::<f32>(words[1], rows * inputs)?;
    let w = memory.read::<f32>(words[2], inputs * outputs)?;
    let mut y = vec![0.0f32; rows * outputs];
    for (y, x) in y.chunks_mut(outputs).zip(x.chunks(inputs)) {
        for (x, w) in x.iter().zip(w.chunks(outputs)) {
            y.iter_mut().zip(w).for_each(|(y, w)| *y += x * w);
        }
    }
    memory.write(words[0], &y)
}

fn host_relu(memory: &mut HostMemory, words: &[u64]) -> Result<(), DeviceError> {
    let x = memory.read::<f32>(words[1], words[2] as usize)?;
    memory.write(words[0], &x.iter().map(|x| x.max(0.0)).collect::<Vec<_>>())
}

fn host_relu_gradient(memory: &mut HostMemory, words: &[u64]) -> Result<(), DeviceError> {
    host_zip(memory, words, |gradient, x| if x > 0.0 { gradient } else { 0.0 })
}

fn host_transpose(memory: &mut HostMemory, words: &[u64]) -> Result<(), DeviceError> {
    let [rows, columns] = [2, 3].map(|i| words[i] as usize);
    let x = memory.read::<f32>(words[1], rows * columns)?;
    memory.write(
        words[0],
        &(0..x.len()).map(|i| x[i % rows * columns + i / rows]).collect::<Vec<_>>(),
    )
}

fn host_add(memory: &mut HostMemory, words: &[u64]) -> Result<(), DeviceError> {
    host_zip(memory, words, |a, b| a + f32::from_bits(words[4] as u32) * b)
}

fn host_zip(
    memory: &mut HostMemory,
    words: &[u64],
    each: impl Fn(f32, f32) -> f32,
) -> Result<(), DeviceError> {
    let a = memory.read::<f32>(words[1], words[3] as usize)?;
    let b = memory.read::<f32>(words[2], words[3] as usize)?;
    memory.write(words[0], &a.iter().zip(b).map(|(&a, b)| each(a, b)).collect::<Vec<_>>())
}

/// Says which device the example is running on.
pub fn announce(device: &graphpool::Device) {
    match device.is_host() {
        true => println!("There is no GPU, so this runs on the host device.\n"),
        false => println!("This runs on the GPU: {}.\n", device.name()),
    }
}

pub fn ensure(condition: bool, otherwise: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(graphpool::Error::other(otherwise)) }
}
