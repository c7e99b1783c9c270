//! Edits to a TOML file that keep the operator's layout and comments.

use std::path::Path;

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use base::error::{Context, Error, Result};
use base::input::{self, MIB};

pub(super) fn parse(text: &str) -> Result<DocumentMut> {
    text.parse()
        .map_err(|error| Error::new(format!("{error}").trim_end()))
}

/// Parses a file that is only read. An error takes one line.
pub(super) fn values(text: &str) -> Result<toml::Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|it| text.get(..it.start));
        let line = before.unwrap_or_default().split('\n').count();
        Error::new(format!("line {line}: {}", error.message()))
    })
}

pub(super) fn read_values(path: &Path) -> Result<toml::Table> {
    let read = input::read_regular(path, 16 * MIB).and_then(|text| values(&text));
    read.with_context(|| format!("read {}", path.display()))
}

/// The table at `path`, made if missing. A new one gets a header only once it holds a value.
pub(super) fn table<'a>(
    mut parent: &'a mut dyn TableLike,
    path: &[&str],
) -> Result<&'a mut dyn TableLike> {
    for key in path {
        if !parent.contains_key(key) {
            let mut new = Table::new();
            new.set_implicit(true);
            parent.insert(key, new.into());
        }
        let child = parent.get_mut(key).and_then(Item::as_table_like_mut);
        parent = child.with_context(|| format!("{key} must be a table"))?;
    }
    Ok(parent)
}

/// Keeps the comment beside an old value, and the quoting of one that is already right.
pub(super) fn set(table: &mut dyn TableLike, key: &str, value: impl Into<Value>) {
    let new: Value = value.into();
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) if old.is_str() && old.as_str() == new.as_str() => {}
        Some(old) => {
            let decor = old.decor().clone();
            *old = new;
            *old.decor_mut() = decor;
        }
        None => drop(table.insert(key, new.into())),
    }
}
