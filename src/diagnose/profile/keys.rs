//! Reading settings by name, from a table or from the environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::{ProfileError, Settings};
use crate::environment::{self, word};
use crate::history::{Level, Schedule};

/// A setting's environment variable is this, and then its key in capitals.
const PREFIX: &str = "GRAPHPOOL_PROFILING_";

/// Where launchers put the global rank. torchrun comes first, as it may run inside any of the others.
const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

const WHOLE_NUMBER: &str = "a whole number, 0 or more";

/// Sets one setting from its text, or says what it expected.
type Setter = fn(&mut Settings, &OsStr) -> Result<(), &'static str>;

const KEYS: &[(&str, Setter)] = &[
    ("enable_memory_snapshot", |to, text| flag(text).map(|on| to.enable_memory_snapshot = on)),
    ("save_memory_snapshot_folder", |to, text| {
        to.save_memory_snapshot_folder = text.into();
        Ok(())
    }),
    ("profile_freq", |to, text| number(text).map(|steps| to.profile_freq = steps)),
    ("resumed_step", |to, text| number(text).map(|step| to.resumed_step = step)),
    ("rank", |to, text| number(text).map(|rank| to.rank = Some(rank))),
    ("usage_threshold", |to, text| {
        number(text).map(|share| to.usage_threshold = share).or(Err("a fraction from 0 to 1"))
    }),
    ("max_disk_bytes", |to, text| number(text).map(|bytes| to.max_disk_bytes = Some(bytes))),
    ("exit_dump_interval_secs", |to, text| {
        number(text).map(|seconds| to.exit_dump_interval_secs = seconds)
    }),
    ("history", |to, text| level(text).map(|level| to.history = Some(level))),
    ("history_events", |to, text| number(text).map(|events| to.history_events = events)),
    ("history_max_bytes", |to, text| number(text).map(|bytes| to.history_max_bytes = bytes)),
    ("wait", |to, text| number(text).map(|steps| schedule(to).wait = steps)),
    ("warm_up", |to, text| number(text).map(|steps| schedule(to).warm_up = steps)),
    ("active", |to, text| number(text).map(|steps| schedule(to).active = steps)),
    ("repeat", |to, text| number(text).map(|cycles| schedule(to).repeat = cycles)),
    ("record_tree_warm_ups", |to, text| flag(text).map(|on| to.record_tree_warm_ups = on)),
];

fn number<T: FromStr>(text: &OsStr) -> Result<T, &'static str> {
    word(text).parse().or(Err(WHOLE_NUMBER))
}

fn flag(text: &OsStr) -> Result<bool, &'static str> {
    environment::switch(&word(text)).ok_or("true or false")
}

fn level(text: &OsStr) -> Result<Level, &'static str> {
    if flag(text) == Ok(false) {
        return Ok(Level::Off);
    }
    Level::deserialize(Value::String(word(text))).or(Err("off, call_site or stacks"))
}

/// The environment variable of the setting `key`.
fn variable_of(key: &str) -> String {
    format!("{PREFIX}{}", key.to_ascii_uppercase())
}

fn schedule(settings: &mut Settings) -> &mut Schedule {
    settings.schedule.get_or_insert(Schedule::active(1))
}

fn bad_value(key: &str, expected: &'static str, text: &OsStr) -> ProfileError {
    ProfileError::BadValue { key: key.into(), expected, found: format!("{text:?}") }
}

impl Settings {
    /// The defaults, changed by the environment as in [`with_env`](Self::with_env).
    pub fn from_env() -> Result<Self, ProfileError> {
        Self::default().with_env()
    }

    /// These settings, overridden by variables such as `GRAPHPOOL_PROFILING_PROFILE_FREQ`.
    ///
    /// Space around a value is ignored, and so is a blank variable. A bad value is an error, and so is
    /// a variable with that prefix that names no setting.
    pub fn with_env(self) -> Result<Self, ProfileError> {
        self.with_variables(std::env::vars_os())
    }

    fn with_variables(
        mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ProfileError> {
        let mut given = Vec::new();
        for (name, text) in variables {
            let name = name.to_string_lossy().into_owned();
            if name.starts_with(PREFIX)
                && let Some(value) = environment::value(&text)
            {
                self.set(&name, value, variable_of)?;
                given.push(name);
            }
        }
        match self.check() {
            Ok(()) => Ok(self),
            // A value that is out of range is blamed on its variable, if that is where it came from.
            Err(ProfileError::BadValue { key, expected, found })
                if given.contains(&variable_of(&key)) =>
            {
                Err(ProfileError::BadValue { key: variable_of(&key), expected, found })
            }
            Err(error) => Err(error),
        }
    }

    /// Sets the setting whose key, as `spell` writes it, is `name`.
    fn set(
        &mut self,
        name: &str,
        text: &OsStr,
        spell: impl Fn(&str) -> String,
    ) -> Result<(), ProfileError> {
        if let Some((_, set)) = KEYS.iter().find(|(key, _)| spell(key) == name) {
            return set(self, text).map_err(|expected| bad_value(name, expected, text));
        }
        let given = name.trim_start_matches(PREFIX).to_ascii_lowercase();
        let keys = KEYS.iter().map(|&(key, _)| key);
        let scored =
            keys.clone().map(|key| (strsim::normalized_damerau_levenshtein(key, &given), key));
        let help = match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((likeness, key)) if likeness >= 0.6 => format!("did you mean `{}`?", spell(key)),
            _ => format!("the settings are {}", keys.map(spell).collect::<Vec<_>>().join(", ")),
        };
        Err(ProfileError::UnknownKey { key: name.into(), help })
    }

    fn from_table(table: BTreeMap<String, Value>) -> Result<Self, ProfileError> {
        let mut settings = Self::default();
        let is_key = |name: &str| KEYS.iter().any(|(key, _)| *key == name);
        for (key, value) in table {
            let text = match value {
                Value::String(text) => text,
                // No setting takes a list or a table, but a wrong key is the first thing to say.
                Value::Array(_) | Value::Object(_) | Value::Null if is_key(&key) => {
                    let (expected, found) =
                        ("a number, a string, true or false", value.to_string());
                    return Err(ProfileError::BadValue { key, expected, found });
                }
                other => other.to_string(),
            };
            settings.set(&key, text.as_ref(), str::to_owned)?;
        }
        settings.check().map(|()| settings)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_table(BTreeMap::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// This process's rank, by the variables that `variable` looks up, or 0 outside a launcher.
pub(super) fn launcher_rank(
    variable: impl Fn(&'static str) -> Option<OsString>,
) -> Result<u64, ProfileError> {
    for name in RANK_VARIABLES {
        let text = variable(name).unwrap_or_default();
        if let Some(value) = environment::value(&text) {
            return number(value).map_err(|expected| bad_value(name, expected, value));
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Settings, String> {
        let variables = variables.iter().map(|&(name, text)| (name.into(), text.into()));
        let base = Settings { profile_freq: 7, resumed_step: 3, ..Settings::default() };
        base.with_variables(variables).map_err(|error| error.to_string())
    }

    #[test]
    fn the_environment_overrides_only_what_it_names() {
        let settings = with(&[
            ("GRAPHPOOL_PROFILING_ENABLE_MEMORY_SNAPSHOT", "True"),
            ("GRAPHPOOL_PROFILING_PROFILE_FREQ", " 25\r"),
            ("GRAPHPOOL_PROFILING_RESUMED_STEP", ""),
            ("PROFILE_FREQ", "1"),
        ]);
        let Settings { enable_memory_snapshot, profile_freq, resumed_step, .. } = settings.unwrap();
        assert_eq!((enable_memory_snapshot, profile_freq, resumed_step), (true, 25, 3));
    }

    #[test]
    fn a_mistake_in_the_environment_is_named_as_it_is_spelt_there() {
        let error = with(&[("GRAPHPOOL_PROFILING_PROFILE_FRQ", "5")]).unwrap_err();
        assert!(error.ends_with("did you mean `GRAPHPOOL_PROFILING_PROFILE_FREQ`?"), "{error}");
        assert_eq!(
            with(&[("GRAPHPOOL_PROFILING_HISTORY", "all")]).unwrap_err(),
            "`GRAPHPOOL_PROFILING_HISTORY` must be off, call_site or stacks, but it is \"all\""
        );
    }

    #[test]
    fn a_value_out_of_range_is_blamed_on_its_variable() {
        for (key, text) in [
            ("profile_freq", "0"),
            ("usage_threshold", "90"),
            ("max_disk_bytes", "0"),
            ("history_events", "0"),
            ("history_max_bytes", "64"),
            ("active", "0"),
        ] {
            let variable = variable_of(key);
            let error = with(&[(&variable, text)]).unwrap_err();
            assert!(error.starts_with(&format!("`{variable}` must be")), "{error}");
        }
    }

    #[test]
    fn space_around_a_value_is_ignored() {
        let settings = with(&[
            ("GRAPHPOOL_PROFILING_SAVE_MEMORY_SNAPSHOT_FOLDER", " My Dumps\r\n"),
            ("GRAPHPOOL_PROFILING_PROFILE_FREQ", " "),
        ])
        .unwrap();
        assert_eq!(settings.save_memory_snapshot_folder.as_os_str(), "My Dumps");
        assert_eq!(settings.profile_freq, 7);
    }

    #[test]
    fn every_word_for_on_and_off_is_understood() {
        let dumps = |word| with(&[("GRAPHPOOL_PROFILING_ENABLE_MEMORY_SNAPSHOT", word)]).unwrap();
        for word in ["on", "TRUE", "1"] {
            assert!(dumps(word).enable_memory_snapshot, "{word}");
        }
        for word in ["Off", "false", "0"] {
            assert!(!dumps(word).enable_memory_snapshot, "{word}");
            let settings = with(&[("GRAPHPOOL_PROFILING_HISTORY", word)]).unwrap();
            assert_eq!(settings.history, Some(Level::Off), "{word}");
        }
    }

    #[test]
    fn the_rank_is_the_innermost_launchers() {
        let rank = |set: &[(&str, &str)]| {
            launcher_rank(|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
        };
        assert_eq!(rank(&[]).unwrap(), 0);
        assert_eq!(rank(&[("SLURM_PROCID", "1"), ("RANK", "13")]).unwrap(), 13);
        assert_eq!(rank(&[("SLURM_PROCID", "1"), ("RANK", "")]).unwrap(), 1);
        assert_eq!(rank(&[("SLURM_PROCID", " 1\n"), ("RANK", " ")]).unwrap(), 1);
        assert!(
            rank(&[("PMI_RANK", "-1")]).unwrap_err().to_string().starts_with("`PMI_RANK` must")
        );
    }
}
