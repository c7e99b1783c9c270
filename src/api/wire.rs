//! Frames, and the messages in them.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, Write};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use base::error::{Cause, Context, Error, Result, bail, ensure};

/// The credit that each stream begins with.
pub const WINDOW: usize = 1 << 20;
pub const MOST_REQUESTS: usize = 4096;
const LONGEST_FRAME: usize = 8 << 20;
const CUT_SHORT: &str = "a frame was cut short";

/// What a frame carries.
pub const MESSAGE: u8 = 0;
const INPUT: u8 = 1;
pub const STDOUT: u8 = 2;
pub const STDERR: u8 = 3;

/// One from the client.
pub struct Frame {
    pub id: u32,
    pub lane: u8,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn read(input: &mut impl BufRead) -> Result<Option<Self>> {
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let [lane] = read_array(input)?;
        if lane > INPUT {
            bail!("this is no frame of Stockade's API, which docs/api.md describes");
        }
        let id = u32::from_be_bytes(read_array(input)?);
        let length = u32::from_be_bytes(read_array(input)?) as usize;
        ensure!(id != 0, "the id 0 is the server's own");
        if length > LONGEST_FRAME {
            bail!("a frame has {length} bytes, and at most {LONGEST_FRAME} are allowed");
        }
        let mut payload = vec![0; length];
        input.read_exact(&mut payload).ok().context(CUT_SHORT)?;
        Ok(Some(Self { id, lane, payload }))
    }
}

fn read_array<const N: usize>(input: &mut impl BufRead) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).ok().context(CUT_SHORT)?;
    Ok(bytes)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where every thread sends its frames.
pub struct Outbox {
    pub output: Mutex<File>,
    /// Hears that the client has stopped reading.
    pub gone: mpsc::Sender<Result<()>>,
}

impl Outbox {
    pub fn send(&self, id: u32, lane: u8, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        let frame = [&[lane][..], &id.to_be_bytes(), &length, payload].concat();
        if lock(&self.output).write_all(&frame).is_err() {
            // The server may be on its way out already.
            let _ = self.gone.send(Ok(()));
        }
    }

    pub fn say(&self, id: u32, message: &impl Serialize) {
        let json = serde_json::to_vec(message).expect("a message has only text as keys");
        self.send(id, MESSAGE, &json);
    }
}

/// A message from the client.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Heard {
    Request(Value),
    Credit {
        lane: u8,
        bytes: usize,
    },
    Signal {
        number: i32,
        #[serde(default)]
        group: bool,
    },
    Resize(Size),
    Cancel,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Size {
    rows: u16,
    columns: u16,
}

impl From<Size> for bundle::ConsoleSize {
    fn from(size: Size) -> Self {
        Self {
            height: size.rows,
            width: size.columns,
        }
    }
}

/// A message to the client, about one request.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Said {
    Warning { message: String },
    Credit { bytes: usize },
    InputClosed,
    Result { value: Value },
    Error(Problem),
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Invalid,
    Refused,
    NotFound,
    NameTaken,
    Os,
    Cancelled,
    Busy,
    Failed,
}

#[derive(Serialize)]
pub struct Problem {
    kind: Kind,
    message: String,
    errno: Option<i32>,
    fix: Option<String>,
    /// The request's field that can't be had, where the request would work without it.
    pub field: Option<&'static str>,
}

impl Problem {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            errno: None,
            fix: None,
            field: None,
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn cancelled() -> Self {
        Self::new(Kind::Cancelled, "it was cancelled")
    }
}

impl<E: Into<Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error: Error = error.into();
        let kind = match error.cause {
            _ if error.is_invalid => Kind::Invalid,
            Cause::Refused { .. } => Kind::Refused,
            Cause::NotFound(_) => Kind::NotFound,
            Cause::NameTaken(_) | Cause::IdTaken(_) => Kind::NameTaken,
            Cause::Os(_) => Kind::Os,
            _ => Kind::Failed,
        };
        let fix = Some(error.problem_and_fix().1).filter(|it| !it.is_empty());
        Self {
            errno: error.errno(),
            fix: fix.map(Into::into),
            ..Self::new(kind, &error)
        }
    }
}

/// An argument, a variable or a path: a string, or `{"base64": ...}` for one that is not UTF-8.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Bytes(pub OsString);

impl TryFrom<Value> for Bytes {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let decode = |code| BASE64_STANDARD.decode(code).ok();
        let bytes = match (value.as_str(), value["base64"].as_str()) {
            (Some(text), _) => text.into(),
            (_, Some(code)) => decode(code).context("that is not base64")?,
            _ => bail!(r#"expected a string or {{"base64": a string}}"#),
        };
        let has_nul = bytes.contains(&0);
        ensure!(!has_nul, "no argument, variable or path can have a NUL");
        Ok(Self(OsString::from_vec(bytes)))
    }
}

pub fn unwrapped(all: Vec<Bytes>) -> Vec<OsString> {
    Vec::from_iter(all.into_iter().map(|it| it.0))
}
