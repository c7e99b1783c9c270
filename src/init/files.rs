//! `put`, `get` and `ls`, as the sandbox's user.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::is_gvisor;
use ::files::archive::copy::{CHUNK, Receiver, Sender, Side, Sink, Skipped, Source, plain, stream};
use base::error::{Context, Failure, Result, ensure};
use base::input;
use base::process::Channel;
use runtime::backend::protocol::{Files, Listed, Reply};

pub fn serve(order: Files, channel: &Channel, [input, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    match order {
        Files::Put { path, name } => put(path.as_ref(), name, channel, input),
        Files::Get(path) => get(path.as_ref(), false, channel, output),
        Files::Read(path) => get(path.as_ref(), true, channel, output),
        Files::List(path) => list(path.as_ref(), output),
    }
}

fn put(path: &Path, name: Option<OsString>, channel: &Channel, input: OwnedFd) -> Result<Reply> {
    telling_skipped(channel, |skipped| {
        let input = &mut BufReader::with_capacity(CHUNK, File::from(input));
        let receiver = &mut Receiver::new(path, name, Side::Inside, skipped);
        let written = stream::read(input, receiver)
            .and_then(|is_whole| is_whole.then_some(()).context("the copy was cut short"));
        written.with_context(|| format!("write {:?}", receiver.target()))
    })
}

fn get(path: &Path, is_plain: bool, channel: &Channel, output: OwnedFd) -> Result<Reply> {
    let read = |skipped: Skipped| {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)?;
        let found = file.metadata()?;
        ensure!(
            found.is_dir() || found.is_file(),
            "it is neither a file nor a folder"
        );
        channel.send(&Reply::Sending {
            is_folder: found.is_dir(),
        })?;
        let output = BufWriter::with_capacity(CHUNK, File::from(output));
        let sink: &mut dyn Sink = match is_plain {
            true => &mut plain::Writer::new(output),
            false => &mut stream::Writer(output),
        };
        let mut sender = Sender::new(sink, skipped);
        sender.guesses_holes = !is_plain && is_gvisor();
        sender.follows_growth = is_plain && found.is_file();
        sender.send(Source::Named(file))
    };
    telling_skipped(channel, read).with_context(|| format!("read {path:?}"))
}

/// Only once `copy` has closed its stream, since until then the host listens to nothing else.
fn telling_skipped(channel: &Channel, copy: impl FnOnce(Skipped) -> Result<()>) -> Result<Reply> {
    let mut skipped = Vec::new();
    let copied = copy(&mut |it| skipped.push(it));
    for entry in skipped {
        channel.send(&Reply::Skipped(Failure::from(&entry)))?;
    }
    copied.map(|()| Reply::Done)
}

fn list(path: &Path, output: OwnedFd) -> Result<Reply> {
    let mut paths = input::list(path).with_context(|| format!("list {path:?}"))?;
    paths.sort();
    // One may be gone by now.
    let describe = |path: &Path| {
        let found = path.symlink_metadata().ok()?;
        let kinds = [
            (found.is_file(), "file"),
            (found.is_dir(), "folder"),
            (found.is_symlink(), "link"),
        ];
        let kind = kinds
            .iter()
            .find(|it| it.0)
            .map_or("other", |it| it.1)
            .into();
        Some(Listed {
            name: path.file_name()?.to_string_lossy().into(),
            kind,
            size: found.len(),
        })
    };
    File::from(output).write_all(&serde_json::to_vec(&Vec::from_iter(
        paths.iter().filter_map(|it| describe(it)),
    ))?)?;
    Ok(Reply::Done)
}
