//! Between text and tokens, with a checkpoint's own tokenizer and chat template.

use std::fmt;
use std::path::Path;

use candle_core::{Error, Result, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::files::{read_optional_json, read_text};

/// A checkpoint's tokenizer.
pub struct Tokenizer {
    tokenizer: tokenizers::Tokenizer,
    chat_template: Option<String>,
    /// The contents of `tokenizer_config.json`, which has the special tokens that a template uses.
    settings: Value,
}

/// Turns tokens into text as they come. A character may take several.
pub struct TextStream<'a>(Box<dyn FnMut(u32) -> tokenizers::Result<Option<String>> + Send + 'a>);

impl Tokenizer {
    /// Reads `tokenizer.json` in `folder`, and a template from `chat_template.jinja` or `tokenizer_config.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("tokenizer.json");
        let mut tokenizer: tokenizers::Tokenizer =
            read_text(&path)?.parse().map_err(|error| Error::msg(error).with_path(&path))?;
        // A file can keep these from training, and they would change a prompt in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;

        let settings: Value =
            read_optional_json(&path.with_file_name("tokenizer_config.json"))?.unwrap_or_default();
        let template_file = path.with_file_name("chat_template.jinja");
        let chat_template = match &settings["chat_template"] {
            _ if template_file.exists() => Some(read_text(&template_file)?),
            Value::Array(named) => {
                let default = named.iter().find(|template| template["name"] == "default");
                default.and_then(|default| default["template"].as_str()).map(str::to_owned)
            }
            template => template.as_str().map(str::to_owned),
        };
        Ok(Self { tokenizer, chat_template, settings })
    }

    /// Whether the model is one for chat, so that [`encode_chat`](Self::encode_chat) works.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// The tokens of a text that is to be continued, with any that the model expects at the start.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens_of(text, true)
    }

    /// The tokens of a chat in which the user has said `message`, and the model is to answer.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.chat_template else {
            bail!("the checkpoint has no `chat_template`")
        };
        let special = |name: &str| {
            let token = &self.settings[name];
            token.as_str().or(token["content"].as_str()).unwrap_or_default()
        };
        let chat = json!({
            "messages": [{"role": "user", "content": message}],
            "add_generation_prompt": true,
            "bos_token": special("bos_token"),
            "eos_token": special("eos_token"),
        });
        let text = render(template, &chat)
            .map_err(|error| Error::msg(error).context("in the `chat_template`"))?;
        self.tokens_of(&text, false)
    }

    fn tokens_of(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, adds_special_tokens).map_err(Error::msg)?.get_ids().to_vec())
    }

    /// For the tokens of one request. Special tokens have no text.
    pub fn stream(&self) -> TextStream<'_> {
        let mut stream = self.tokenizer.decode_stream(true);
        TextStream(Box::new(move |token| stream.step(token)))
    }
}

/// Renders a template as transformers does, whose templates are written for Python.
fn render(template: &str, chat: &Value) -> std::result::Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now())
            .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    environment.render_str(template, Serde(chat))
}

impl TextStream<'_> {
    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        Ok(self.0(token).map_err(Error::msg)?.unwrap_or_default())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.tokenizer.get_vocab_size(true))
    }
}

impl fmt::Debug for TextStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TextStream")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_has_what_transformers_gives_it() {
        let rendered = |template| render(template, &json!({"text": " <a> "}));
        assert_eq!(rendered("  {% if true %}\n{{ text.strip() }}{% endif %}").unwrap(), "<a>");
        assert!(rendered("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() > 2000);
        let raised = rendered("{{ raise_exception('no system role') }}").unwrap_err();
        assert!(raised.to_string().contains("no system role"));
    }
}
