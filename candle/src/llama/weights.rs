//! A checkpoint's tensors, each of which a model must take.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device, Result, Shape, Tensor, bail, safetensors};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;
use parking_lot::Mutex;
use serde::Deserialize;

use super::files::read_optional_json;

/// The tensors that have not been taken yet. They wait on the host, so the device never has one in two types.
pub(super) struct Weights(Mutex<BTreeMap<String, Tensor>>);

impl Weights {
    /// Reads `model.safetensors`, or the files that its index lists.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let files = match read_optional_json::<Index>(&folder.join("model.safetensors.index.json"))?
        {
            Some(index) => index.weight_map.into_values().collect(),
            None => BTreeSet::from(["model.safetensors".to_owned()]),
        };
        let mut tensors = BTreeMap::new();
        for path in files.into_iter().map(|file| folder.join(file)) {
            tensors.extend(
                safetensors::load(&path, &Device::Cpu).map_err(|error| error.with_path(path))?,
            );
        }
        Ok(Self(Mutex::new(tensors)))
    }

    /// A tensor that is left over belongs to some design that the config does not mention, and the model's
    /// results would be wrong without it.
    pub(super) fn expect_all_taken(&self) -> Result<()> {
        // Some checkpoints save a copy of tied embeddings, or of the rotary frequencies.
        let is_copy =
            |name: &&String| *name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
        match self.0.lock().keys().find(|name| !is_copy(name)) {
            Some(name) => {
                bail!("the checkpoint has the tensor {name:?}, for which its config has no place")
            }
            None => Ok(()),
        }
    }
}

impl SimpleBackend for &Weights {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, device)?;
        if *tensor.shape() != shape {
            bail!(
                "the tensor {name:?} has the shape {:?}, but the config calls for {shape:?}",
                tensor.shape()
            );
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.0.lock().remove(name) {
            Some(tensor) => tensor.to_device(device)?.to_dtype(dtype),
            None => bail!("the checkpoint lacks the tensor {name:?}"),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }
}
