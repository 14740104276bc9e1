//! Random weights that depend only on their names, so that any two models or processes can have the same.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// Remembers each tensor that it has given. Its clones share them.
#[derive(Clone, Default)]
pub struct Weights(Arc<Mutex<HashMap<String, Tensor>>>);

impl Weights {
    pub fn builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), dtype, device.clone())
    }

    pub fn given(&self) -> HashMap<String, Tensor> {
        self.0.lock().unwrap().clone()
    }
}

/// Values that keep a layer's results about as large as its inputs. No bias is 0, and no norm's weight is 1.
pub fn random(name: &str, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let (shape, mut hasher) = (shape.into(), DefaultHasher::new());
    name.hash(&mut hasher);
    let mut random = fastrand::Rng::with_seed(hasher.finish());
    let (middle, spread) = match shape.dims() {
        [_] => (if name.ends_with("bias") { 0.0 } else { 1.0 }, 0.3),
        // A larger embedding keeps a model from giving one token over and over.
        _ if name.contains("embed_tokens") => (0.0, 2.0),
        dims => (0.0, (3.0 * dims[0] as f32 / shape.elem_count() as f32).sqrt()),
    };
    let values = (0..shape.elem_count()).map(|_| middle + spread * (2.0 * random.f32() - 1.0));
    Tensor::from_vec(values.collect(), shape, device)
}

impl SimpleBackend for Weights {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, on: &Device) -> Result<Tensor> {
        let tensor = random(name, shape, on)?.to_dtype(dtype)?;
        self.0.lock().unwrap().insert(name.to_owned(), tensor.clone());
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} has no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
