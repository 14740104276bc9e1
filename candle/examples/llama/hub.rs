//! Finding a checkpoint on this machine, or on the Hugging Face hub.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The folder of `model`, which is either a folder or a name on the hub. A download is kept in the user's cache.
pub fn folder_of(model: &str) -> candle_core::Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_name = |part: &str| part.starts_with(|first: char| first.is_ascii_alphanumeric());
    if Path::new(model).exists() || model.split('/').count() != 2 || !model.split('/').all(is_name)
    {
        candle_core::bail!(
            "{model:?} is neither a checkpoint's folder nor a name such as {DEFAULT_MODEL:?}"
        );
    }
    cached(model).map_err(|error| {
        candle_core::Error::Msg(format!(
            "{model:?} is not a folder, and cannot be had from the hub: {error}"
        ))
    })
}

fn cached(model: &str) -> Result<PathBuf> {
    let cache = dirs::cache_dir().ok_or("there is no folder for caches")?.join("graphpool");
    let folder = inside(&cache, &model.replace('/', "--"))?;
    if !folder.is_dir() {
        // Only a whole checkpoint gets the name.
        fs::create_dir_all(&cache)?;
        let partial = tempfile::tempdir_in(&cache)?;
        download_all(model, partial.path())?;
        fs::rename(&partial, &folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    match Path::new(name).components().collect::<Vec<_>>()[..] {
        [Component::Normal(name)] => Ok(folder.join(name)),
        _ => Err(format!("{name:?} is not a plain name").into()),
    }
}

fn download_all(model: &str, folder: &Path) -> Result<()> {
    let required = |file: &str| match download(model, file, folder)? {
        true => Result::Ok(()),
        false => Err(format!("it has no {file}").into()),
    };
    required("config.json")?;
    // There is no use in fetching the weights of a model that cannot be run.
    graphpool_candle::llama::Config::open(folder)?;
    eprintln!("Downloading {model}");
    required("tokenizer.json")?;
    for file in ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        download(model, file, folder)?;
    }
    if !download(model, "model.safetensors", folder)? {
        required("model.safetensors.index.json")?;
        let index: serde_json::Value =
            serde_json::from_slice(&fs::read(folder.join("model.safetensors.index.json"))?)?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        shards
            .filter_map(|shard| shard.as_str())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .try_for_each(required)?;
    }
    Ok(())
}

/// Says whether the model has such a file.
fn download(model: &str, file: &str, folder: &Path) -> Result<bool> {
    let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let mut request = ureq::get(&format!("{hub}/{model}/resolve/main/{file}"));
    if let Ok(token) = std::env::var("HF_TOKEN") {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    let path = inside(folder, file)?;
    match request.call() {
        Ok(response) => std::io::copy(&mut response.into_reader(), &mut File::create(path)?)?,
        Err(ureq::Error::Status(404, _)) => return Ok(false),
        Err(ureq::Error::Status(401 | 403, _)) => {
            return Err("there is no such model, or it needs an `HF_TOKEN`".into());
        }
        Err(error) => return Err(error.into()),
    };
    Ok(true)
}
