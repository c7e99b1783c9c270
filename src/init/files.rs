//! `put`, `get` and `ls`, as the sandbox's user.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use super::is_gvisor;
use ::files::archive::copy::{CHUNK, Receiver, Sender, Sink, Skipped, Source, Target};
use ::files::archive::copy::{plain, stream, widen};
use base::error::{Context, Failure, Result, bail};
use base::process::Channel;
use base::{fd, input};
use runtime::backend::protocol::{Files, Listed, Reply};

pub fn serve(order: Files, channel: &Channel, [input, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    match order {
        Files::Put { path, name } => put(Target::new(path.as_ref(), name), channel, input),
        Files::Get(path) => get(path.as_ref(), false, channel, output),
        Files::Read(path) => get(path.as_ref(), true, channel, output),
        Files::List(path) => list(path.as_ref(), output),
    }
}

fn put(target: Target, channel: &Channel, input: OwnedFd) -> Result<Reply> {
    let writing = format!("write {:?}", target.path());
    let write = |skipped: Skipped| {
        widen(&input);
        let input = &mut BufReader::with_capacity(CHUNK, File::from(input));
        let is_whole = stream::read(input, &mut Receiver::inside(target, skipped))?;
        is_whole.then_some(()).context("the copy was cut short")
    };
    telling_skipped(channel, write).context(writing)
}

fn get(path: &Path, is_plain: bool, channel: &Channel, output: OwnedFd) -> Result<Reply> {
    let read = |skipped: Skipped| {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags, Mode::empty())?;
        let kind = fd::kind(&file)?;
        let is_folder = kind.is_dir();
        if !is_folder && !kind.is_file() {
            bail!("it is neither a file nor a folder");
        }
        channel.send(&Reply::Sending { is_folder })?;
        widen(&output);
        let output = BufWriter::with_capacity(CHUNK, File::from(output));
        let sink: &mut dyn Sink = match is_plain {
            true => &mut plain::Writer::new(output),
            false => &mut stream::Writer(output),
        };
        let mut sender = Sender::new(sink, skipped);
        sender.guesses_holes = !is_plain && is_gvisor();
        sender.follows_growth = is_plain && !is_folder;
        sender.send(Source::Named(file.into()))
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
        let kind = match found.file_type() {
            kind if kind.is_file() => "file",
            kind if kind.is_dir() => "folder",
            kind if kind.is_symlink() => "link",
            _ => "other",
        };
        Some(Listed {
            name: path.file_name()?.to_string_lossy().into(),
            kind: kind.into(),
            size: found.len(),
        })
    };
    let listed = Vec::from_iter(paths.iter().filter_map(|it| describe(it)));
    File::from(output).write_all(&serde_json::to_vec(&listed)?)?;
    Ok(Reply::Done)
}
