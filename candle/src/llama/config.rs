//! A checkpoint's `config.json`.

use std::f32::consts::TAU;
use std::fmt::Debug;
use std::num::NonZeroU32;
use std::path::Path;

use candle_core::{Error, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::files::{parse_json, read_optional_json, read_text};
use crate::Rotary;

/// A model's dimensions. One that exists is one that [`Model`](super::Model) can run.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    pub(super) hidden: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) head_size: usize,
    pub(super) max_len: usize,
    pub(super) epsilon: f64,
    pub(super) frequencies: Vec<f32>,
    pub(super) has_tied_embeddings: bool,
    /// Whether queries and keys are normalised, head by head.
    pub(super) has_head_norms: bool,
    pub(super) biases: Biases,
    pub(super) stop_tokens: Vec<u32>,
}

/// Which linear layers have biases.
#[derive(Clone, Copy, Debug)]
pub(super) struct Biases {
    pub attention_inputs: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// The keys that bear on a model's results. Others, such as those for training, are passed over.
#[derive(Deserialize)]
struct Published {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f64>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    eos_token_id: Option<Tokens>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 puts both of the above.
    rope_parameters: Option<Rope>,
    rope_interleaved: Option<bool>,
    partial_rotary_factor: Option<f64>,
    use_sliding_window: Option<bool>,
    layer_types: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    /// The older name of that.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token or a list of tokens")]
enum Tokens {
    One(u32),
    Many(Vec<u32>),
}

impl Tokens {
    fn all(tokens: Option<Self>) -> Vec<u32> {
        match tokens {
            None => Vec::new(),
            Some(Self::One(token)) => vec![token],
            Some(Self::Many(tokens)) => tokens,
        }
    }
}

/// No published model comes near this, and it keeps a mistake from taking all of the host's memory.
const MAX_HEAD_SIZE: usize = 1 << 12;

fn unsupported(key: &str, value: impl Debug, supported: &str) -> Error {
    Error::msg(format!("`{key}` is {value:?}, but only {supported} is supported"))
}

/// Fails if `key` is there, and has any value but `supported`.
fn expect<T: PartialEq + Debug>(key: &str, value: Option<T>, supported: T) -> Result<()> {
    match value {
        Some(value) if value != supported => {
            Err(unsupported(key, value, &format!("{supported:?}")))
        }
        _ => Ok(()),
    }
}

fn positive(key: &str, value: Option<f32>) -> Result<f32> {
    match value {
        Some(value) if value > 0.0 && value.is_finite() => Ok(value),
        Some(value) => Err(unsupported(key, value, "a number above 0")),
        None => bail!("`{key}` is missing"),
    }
}

impl Config {
    /// Reads `config.json` in `folder`, and any further stop tokens from `generation_config.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Generation {
            eos_token_id: Option<Tokens>,
        }

        let path = folder.as_ref().join("config.json");
        let mut config =
            Self::from_json(&read_text(&path)?).map_err(|error| error.with_path(&path))?;
        let generation =
            read_optional_json::<Generation>(&path.with_file_name("generation_config.json"))?;
        config
            .stop_tokens
            .extend(Tokens::all(generation.and_then(|generation| generation.eos_token_id)));
        Ok(config)
    }

    /// From the text of a `config.json`. Anything that is not supported is an error that names its key.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Family {
            model_type: String,
        }

        // This comes first, because another family would lack the other keys.
        let family = parse_json::<Family>(text)?.model_type;
        if !["llama", "qwen2", "qwen3"].contains(&family.as_str()) {
            return Err(unsupported("model_type", family, r#""llama", "qwen2" or "qwen3""#));
        }
        let published: Published = parse_json(text)?;
        published.refuse_other_designs()?;

        let size = |size: NonZeroU32| size.get() as usize;
        let (width, heads) = (size(published.hidden_size), size(published.num_attention_heads));
        let key_heads = published.num_key_value_heads.map_or(heads, size);
        if heads % key_heads != 0 {
            return Err(unsupported(
                "num_key_value_heads",
                key_heads,
                "a factor of `num_attention_heads`",
            ));
        }
        let head_size =
            published.head_dim.map_or(if family == "qwen3" { 128 } else { width / heads }, size);
        if !head_size.is_multiple_of(2) || !(2..=MAX_HEAD_SIZE).contains(&head_size) {
            return Err(unsupported(
                "head_dim",
                head_size,
                &format!("an even size up to {MAX_HEAD_SIZE}"),
            ));
        }
        let attention_bias = published.attention_bias == Some(true);
        Ok(Self {
            vocabulary: size(published.vocab_size),
            width,
            hidden: size(published.intermediate_size),
            layers: size(published.num_hidden_layers),
            heads,
            key_heads,
            head_size,
            max_len: published.max_position_embeddings.map_or(2048, size),
            epsilon: published.rms_norm_eps.unwrap_or(1e-6),
            frequencies: published.frequencies(head_size)?,
            has_tied_embeddings: published.tie_word_embeddings == Some(true),
            has_head_norms: family == "qwen3",
            biases: Biases {
                attention_inputs: attention_bias || family == "qwen2",
                attention_output: attention_bias && family != "qwen2",
                mlp: published.mlp_bias == Some(true),
            },
            stop_tokens: Tokens::all(published.eos_token_id),
        })
    }

    /// How many tokens the model knows.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that it was made for in one sequence.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// The tokens with which it ends a text.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

impl Published {
    fn refuse_other_designs(&self) -> Result<()> {
        expect("hidden_act", self.hidden_act.as_deref(), "silu")?;
        expect("rope_interleaved", self.rope_interleaved, false)?;
        expect("partial_rotary_factor", self.partial_rotary_factor, 1.0)?;
        expect("use_sliding_window", self.use_sliding_window, false)?;
        for kind in self.layer_types.iter().flatten() {
            expect("layer_types", Some(kind.as_str()), "full_attention")?;
        }
        if self.quantization_config.is_some() {
            bail!(
                "there is a `quantization_config`, but only weights in floating point are supported"
            );
        }
        Ok(())
    }

    fn frequencies(&self, head_size: usize) -> Result<Vec<f32>> {
        let theta =
            self.rope_parameters.iter().chain(&self.rope_scaling).find_map(|rope| rope.rope_theta);
        let theta = positive("rope_theta", theta.or(self.rope_theta).or(Some(10_000.0)))?;
        let frequencies = Rotary::frequencies(head_size, theta);
        match (&self.rope_scaling, &self.rope_parameters) {
            (Some(rope), _) => rope.scale("rope_scaling", frequencies),
            (None, Some(rope)) => rope.scale("rope_parameters", frequencies),
            (None, None) => Ok(frequencies),
        }
    }
}

impl Rope {
    /// `name` is the key that this was under.
    fn scale(&self, name: &str, frequencies: Vec<f32>) -> Result<Vec<f32>> {
        let key = |part| format!("{name}.{part}");
        expect(&key("partial_rotary_factor"), self.partial_rotary_factor, 1.0)?;
        let factor = || positive(&key("factor"), self.factor);
        match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            Some("default") => Ok(frequencies),
            None if self.factor.is_none() => Ok(frequencies),
            Some("linear") => {
                factor().map(|factor| frequencies.iter().map(|one| one / factor).collect())
            }
            Some("llama3") => {
                let factor = factor()?;
                let low = positive(&key("low_freq_factor"), self.low_freq_factor)?;
                let high = positive(&key("high_freq_factor"), self.high_freq_factor)?;
                let len = positive(
                    &key("original_max_position_embeddings"),
                    self.original_max_position_embeddings,
                )?;
                // A pair that turns fewer than `low` times in the original length is slowed by the whole factor,
                // and one that turns more than `high` times is not slowed at all.
                let slowed = |&frequency: &f32| match len / (TAU / frequency) {
                    turns if turns >= high => frequency,
                    turns if turns <= low => frequency / factor,
                    turns => {
                        let kept = (turns - low) / (high - low);
                        (1.0 - kept) * frequency / factor + kept * frequency
                    }
                };
                Ok(frequencies.iter().map(slowed).collect())
            }
            other => Err(unsupported(
                &key("rope_type"),
                other.unwrap_or(""),
                r#""default", "linear" or "llama3""#,
            )),
        }
    }
}
