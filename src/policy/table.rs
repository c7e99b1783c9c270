//! Turns the declarations in `keys` into a struct, its defaults, its reader and its order.

use toml::{Table, Value};

use base::error::{Context, Result, bail};
use base::input::suggest;

/// Each line is `key: type = default, reader;`. A record stores the table under these same names, so
/// a new key needs `#[serde(default)]`, and that value has to mean what releases without the key did.
macro_rules! table {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $key:ident: $type:ty = $default:expr, $read:expr;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub struct $name { $($(#[$note])* pub $key: $type,)+ }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl $name {
            pub(super) fn read(&mut self, section: &mut Section) -> Result<()> {
                $(section.set(stringify!($key), &mut self.$key, $read)?;)+
                Ok(())
            }
        }
    };
}

/// Each line is `key: type = default [=> untrusted's], reader, stricter [, relaxation];`.
/// `stricter` picks one of two values, or `None` if they have no order. `relaxation` describes a value
/// that is not at least as strict as the built-in one.
macro_rules! tier_table {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $key:ident: $type:ty = $default:expr
        $(=> $untrusted:expr)?, $read:expr, $stricter:expr $(, $relaxation:expr)?;)+ }) => {
        table! { $(#[$doc])* $name { $($(#[$note])* $key: $type = $default, $read;)+ } }

        impl $name {
            pub fn built_in(tier: Tier) -> Self {
                match tier {
                    Tier::Untrusted => Self { $($($key: $untrusted,)?)+ ..Self::default() },
                    _ => Self::default(),
                }
            }

            /// The stricter value of each key. Of two that have no order, it is the one that was set.
            /// If both were, the error is the key's name.
            pub(super) fn stricter(tiers: [Tier; 2], [a, b]: [&Self; 2]) -> Result<Self, &'static str> {
                let [unset_a, unset_b] = tiers.map(Self::built_in);
                Ok(Self { $($key: $stricter(&a.$key, &b.$key)
                    .or_else(|| (a.$key == unset_a.$key).then(|| Clone::clone(&b.$key)))
                    .or_else(|| (b.$key == unset_b.$key).then(|| Clone::clone(&a.$key)))
                    .ok_or(stringify!($key))?,)+ })
            }

            pub(super) fn copy_keys(&mut self, from: &Self, is_wanted: impl Fn(&str) -> bool) {
                $(if is_wanted(stringify!($key)) {
                    self.$key.clone_from(&from.$key);
                })+
            }

            /// Each way in which these rules allow more than the built-in definition of `tier`.
            /// `table` is what the policy calls them.
            pub fn relaxations(&self, tier: Tier, table: &str) -> Vec<String> {
                let (base, mut found) = (Self::built_in(tier), Vec::new());
                $(let (from, to) = (&base.$key, &self.$key);
                if from != to && $stricter(from, to).as_ref() != Some(to) {
                    let name = stringify!($key);
                    let notes: Vec<String> = None$(.or(Some($relaxation(from, to))))?.unwrap_or_default();
                    found.extend(notes.iter().map(|note| format!("{table}.{name} {note}")));
                })+
                found
            }
        }
    };
}

/// The values of a key that takes one of a few words, which are these names in kebab case.
macro_rules! words {
    ($($name:ident { $($word:ident),+ })+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($word),+ }
    )+};
}

pub(super) use {table, tier_table, words};

/// The names of the keys that a table spells out.
pub type Keys = std::collections::BTreeSet<String>;

/// A table whose keys are taken out as they are read, so that what remains is unknown.
#[derive(Default)]
pub struct Section {
    prefix: String,
    table: Table,
    known: Vec<&'static str>,
    /// The keys that have been looked for above the first table.
    top: Vec<&'static str>,
}

impl Section {
    /// The whole file.
    pub fn new(table: Table) -> Self {
        Self {
            table,
            ..Self::default()
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// The keys that have not been read yet.
    pub fn keys(&self) -> Keys {
        self.table.keys().cloned().collect()
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.table.remove(key)
    }

    pub fn set<T>(
        &mut self,
        key: &'static str,
        field: &mut T,
        read: impl Fn(&Value) -> Result<T>,
    ) -> Result<()> {
        if let Some(value) = self.take(key) {
            *field = read(&value).with_context(|| format!("{}{key}", self.prefix))?;
        }
        Ok(())
    }

    pub fn section(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let value = self.take(key);
        value.map_or(Ok(()), |value| self.enter(key, value, read))
    }

    /// For a table of tables whose names are the operator's.
    pub fn each_section(
        &mut self,
        mut read: impl FnMut(&str, &mut Self) -> Result<()>,
    ) -> Result<()> {
        for (name, value) in std::mem::take(&mut self.table) {
            let shown = name.escape_debug().to_string();
            self.enter(&shown, value, |keys| read(&name, keys))?;
        }
        Ok(())
    }

    fn enter(
        &self,
        key: &str,
        value: Value,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Value::Table(table) = value else {
            bail!("{0}{key} must be a table, as in [{0}{key}]", self.prefix);
        };
        let mut section = Self::new(table);
        section.prefix = format!("{}{key}.", self.prefix);
        let is_top = self.prefix.is_empty();
        section.top = if is_top { &self.known } else { &self.top }.clone();
        read(&mut section)?;
        section.finish()
    }

    /// Fails if a key is left.
    pub fn finish(self) -> Result<()> {
        let table = self.prefix.trim_end_matches('.');
        match self.table.keys().next() {
            None => Ok(()),
            Some(key) if key == "trusted" && table == "tiers" => {
                bail!("tiers.trusted has no settings: that tier runs the bundle as it is")
            }
            Some(key) if self.top.contains(&key.as_str()) => {
                bail!("{key} is under [{table}], and belongs above the first table")
            }
            Some(key) => {
                let (shown, fix) = (key.escape_debug(), suggest(key, &self.known));
                bail!("unknown key {}{shown}. {fix}", self.prefix)
            }
        }
    }
}
