//! Prints results: as lines, as JSON, or as tables on a page.

use std::env;
use std::io::{self, ErrorKind, IsTerminal, Write};

use serde::Serialize;

use base::error::{Context, Result};
use base::text::{printable, printable_json};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

#[derive(clap::Args)]
pub struct Listing {
    /// The format of the list
    #[arg(short, long, value_enum, default_value_t)]
    pub format: Format,
}

/// Prints a line. A reader that has gone away, as `head` does, is no error.
pub fn line(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("write to standard output"),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&printable_json(serde_json::to_string(value)?))
}

pub fn pretty_json(value: &impl Serialize) -> Result<()> {
    line(&printable_json(serde_json::to_string_pretty(value)?))
}

/// Prints text that is meant for a file, so it is an error if any of it is lost.
pub fn whole(bytes: &[u8]) -> Result<()> {
    let written = io::stdout().write_all(bytes);
    written.context("write to standard output")
}

/// Each number is the style's code in a terminal's escape sequence.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain = 0,
    Heading = 1,
    Bad = 31,
    Good = 32,
    Notice = 33,
}

pub struct Cell(String, Style);

impl Style {
    pub fn of(self, text: impl ToString) -> Cell {
        Cell(printable(&text.to_string()), self)
    }
}

pub fn plain(text: impl ToString) -> Cell {
    Style::Plain.of(text)
}

/// A table's row. Each value that is not a [`Cell`] yet becomes a plain one.
macro_rules! row {
    ($($value:expr),+ $(,)?) => { vec![$($crate::output::Cell::from($value)),+] };
}
pub(crate) use row;

impl<T: std::fmt::Display> From<T> for Cell {
    fn from(text: T) -> Self {
        plain(text)
    }
}

pub fn headings(names: &[&str]) -> Vec<Cell> {
    names.iter().map(|name| Style::Heading.of(name)).collect()
}

/// Tables, with an empty line between them.
pub struct Page {
    tables: Vec<String>,
    is_coloured: bool,
    /// The spaces between columns, and a column's least width with those.
    spacing: (usize, usize),
}

impl Page {
    /// One table, as runc lays it out.
    pub fn print_like_runc(rows: impl IntoIterator<Item = Vec<Cell>>) -> Result<()> {
        let mut page = Self {
            tables: Vec::new(),
            is_coloured: false,
            spacing: (3, 12),
        };
        page.table(rows);
        line(&page.tables.concat())
    }

    /// A row's last cell is not padded, and does not widen its column.
    pub fn table(&mut self, rows: impl IntoIterator<Item = Vec<Cell>>) {
        let rows: Vec<Vec<Cell>> = rows.into_iter().collect();
        let (gap, least) = self.spacing;
        let mut widths = vec![least; rows.iter().map(Vec::len).max().unwrap_or(0)];
        for (_, padded) in rows.iter().filter_map(|row| row.split_last()) {
            for (Cell(text, _), width) in padded.iter().zip(&mut widths) {
                *width = (text.chars().count() + gap).max(*width);
            }
        }
        let lay_out = |row: &Vec<Cell>| {
            let cells = row.iter().zip(&widths).map(|(Cell(text, style), width)| {
                let padding = " ".repeat(width.saturating_sub(text.chars().count()));
                match self.is_coloured && *style != Style::Plain {
                    true => format!("\x1b[{}m{text}\x1b[0m{padding}", *style as u8),
                    false => format!("{text}{padding}"),
                }
            });
            cells.collect::<String>().trim_end().to_owned()
        };
        let lines: Vec<String> = rows.iter().map(lay_out).collect();
        if !lines.is_empty() {
            self.tables.push(lines.join("\n"));
        }
    }

    /// A list of things to notice under one heading, or nothing if there are none.
    pub fn notices(&mut self, heading: &str, texts: &[String]) {
        let rows = texts.iter().map(|it| vec![Style::Notice.of(it)]);
        self.section(&[heading], rows);
    }

    /// A table under headings, or nothing if it has no rows.
    pub fn section(&mut self, names: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_some() {
            self.listing(names, rows);
        }
    }

    /// A table under headings, even if it has no rows.
    pub fn listing(&mut self, names: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) {
        self.table([headings(names)].into_iter().chain(rows));
    }
}

/// Prints `value` as JSON, or as `lay_out` puts it on a page.
fn print(format: Format, value: &impl Serialize, lay_out: impl FnOnce(&mut Page)) -> Result<()> {
    if format == Format::Json {
        return pretty_json(value);
    }
    let is_unwanted = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || env::var_os("TERM").is_some_and(|name| name == "dumb");
    let mut page = Page {
        tables: Vec::new(),
        is_coloured: io::stdout().is_terminal() && !is_unwanted,
        spacing: (2, 0),
    };
    lay_out(&mut page);
    line(&page.tables.join("\n\n"))
}

/// The same for a list, with a row for each item.
pub fn print_list<T: Serialize>(
    format: Format,
    all: Vec<T>,
    names: &[&str],
    row: fn(&T) -> Vec<Cell>,
) -> Result<()> {
    print(format, &all, |page| {
        page.listing(names, all.iter().map(row))
    })
}

/// The same for a report of the `evidence` crate, whose JSON has a version.
pub fn print_evidence<T: Serialize>(
    format: Format,
    value: &T,
    lay_out: fn(&mut Page, &T),
) -> Result<()> {
    let versioned = evidence::versioned(value);
    print(format, &versioned, |page| lay_out(page, value))
}
