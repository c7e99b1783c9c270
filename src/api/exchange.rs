//! One request's streams, with their credit, and the client's means to steer it.

use std::io::{self, BufReader, Cursor, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Builder};

use rustix::io::Errno;

use crate::wire::{Heard, Outbox, STDERR, STDOUT, Said, WINDOW, lock};
use base::error::{Context, Result, ensure};
use base::process::Channel;
use runtime::backend::protocol::Request;

/// What a pipe holds.
const CHUNK: usize = 64 << 10;

pub const OUTPUT_DROPPED: &str = "it was cancelled, and some of its output was dropped";

pub struct Exchange {
    id: u32,
    outbox: Arc<Outbox>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// What has come and has not been read. The client gets credit for it once it has been.
    input: Vec<u8>,
    has_input_ended: bool,
    has_command_ended: bool,
    /// For standard output and standard error.
    credit: [usize; 2],
    /// Closing it cancels the request.
    steering: Option<Channel>,
}

impl Exchange {
    /// Also returns the end on which a command hears what the client wants of it.
    pub fn new(id: u32, outbox: Arc<Outbox>) -> Result<(Arc<Self>, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        // The thread that steers serves every request, and so must not wait for one.
        rustix::io::ioctl_fionbio(&ours, true)?;
        let state = Mutex::new(State {
            credit: [WINDOW; 2],
            steering: Some(ours),
            ..State::default()
        });
        let exchange = Self {
            id,
            outbox,
            state,
            changed: Condvar::new(),
        };
        Ok((Arc::new(exchange), theirs))
    }

    pub fn say(&self, message: &Said) {
        self.outbox.say(self.id, message);
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_all();
        outcome
    }

    fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let must_wait = |state: &mut State| state.steering.is_some() && !is_ready(state);
        let state = self.changed.wait_while(lock(&self.state), must_wait);
        state.unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cancel(&self) {
        self.change(|state| state.steering = None);
    }

    pub fn is_cancelled(&self) -> bool {
        lock(&self.state).steering.is_none()
    }

    pub fn take_input(&self, bytes: &[u8]) -> Result<()> {
        self.change(|state| {
            ensure!(!state.has_input_ended, "input came after its end");
            let has_credit = state.input.len() + bytes.len() <= WINDOW;
            ensure!(has_credit, "input came with no credit for it");
            state.input.extend(bytes);
            state.has_input_ended = bytes.is_empty();
            Ok(())
        })
    }

    pub fn steer(&self, message: Heard) -> Result<()> {
        self.change(|state| {
            let Some(steering) = &state.steering else {
                return Ok(());
            };
            // Only a command hears these, and it may have ended.
            let tell = |request| drop(steering.send(&request));
            match message {
                Heard::Credit { lane, bytes } => {
                    let credit = state.credit.get_mut(lane.wrapping_sub(STDOUT) as usize);
                    let credit = credit.context("credit is for the lanes 2 and 3")?;
                    *credit = credit.saturating_add(bytes);
                }
                Heard::Signal { number, group } => {
                    ensure!((1..=64).contains(&number), "{number} is not a signal");
                    match group {
                        true => tell(Request::SignalGroup(number)),
                        false => tell(Request::Signal(number)),
                    }
                }
                Heard::Resize(size) => tell(Request::Resize(size.into())),
                Heard::Cancel | Heard::Request(_) => state.steering = None,
            }
            Ok(())
        })
    }

    /// It fails unless the client itself ends the stream.
    pub fn input(&self) -> impl Read {
        Input(self, Cursor::default())
    }

    pub fn output(&self, lane: u8) -> impl Write {
        Output(self, lane)
    }

    /// Gives `run` a command's three streams, and adds `end` to the client's input. Once the output is over, returns
    /// whether all of it was sent.
    pub fn with_streams<T>(
        &self,
        end: &[u8],
        run: impl FnOnce([OwnedFd; 3]) -> Result<T>,
    ) -> Result<(T, bool)> {
        let (input, feed) = io::pipe()?;
        let (output, stdout) = io::pipe()?;
        let (errors, stderr) = io::pipe()?;
        let deliver = |pipe: PipeReader, lane| {
            let pipe = &mut BufReader::with_capacity(CHUNK, pipe);
            let sent = io::copy(pipe, &mut self.output(lane));
            // After a cancel the rest is dropped, so that no write holds up the command's last moments.
            io::copy(pipe, &mut io::sink()).and(sent).is_ok()
        };
        let feed = move || {
            let input = &mut BufReader::with_capacity(CHUNK, self.input().chain(end));
            let error = io::copy(input, &mut &feed).err()?;
            if error.kind() == io::ErrorKind::BrokenPipe {
                self.say(&Said::InputClosed);
            }
            // The pipe stays open until the command is dead, which must not take part of its input for the whole.
            Some(feed)
        };
        thread::scope(|scope| {
            let streams = [input.into(), stdout.into(), stderr.into()];
            let output = Builder::new().spawn_scoped(scope, move || deliver(output, STDOUT))?;
            let errors = Builder::new().spawn_scoped(scope, move || deliver(errors, STDERR))?;
            let _feeding = Builder::new().spawn_scoped(scope, feed)?;
            let outcome = run(streams);
            self.change(|state| state.has_command_ended = true);
            let sent = [output, errors].map(|it| it.join().unwrap_or_default());
            Ok((outcome?, sent == [true; 2]))
        })
    }
}

struct Input<'a>(&'a Exchange, Cursor<Vec<u8>>);

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(exchange, taken) = self;
        if taken.position() == taken.get_ref().len() as u64 {
            let mut state = exchange.wait_until(|it| {
                !it.input.is_empty() || it.has_input_ended || it.has_command_ended
            });
            if state.steering.is_none() || state.has_command_ended {
                return Err(Errno::CANCELED.into());
            }
            let (bytes, expects_more) = (state.input.len(), !state.has_input_ended);
            *taken = Cursor::new(std::mem::take(&mut state.input));
            drop(state);
            if expects_more {
                exchange.say(&Said::Credit { bytes });
            }
        }
        taken.read(buffer)
    }
}

struct Output<'a>(&'a Exchange, u8);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(exchange, lane) = *self;
        let index = usize::from(lane - STDOUT);
        let mut state = exchange.wait_until(|it| it.credit[index] > 0);
        if state.credit[index] == 0 {
            return Err(Errno::CANCELED.into());
        }
        let count = bytes.len().min(state.credit[index]);
        state.credit[index] -= count;
        drop(state);
        exchange.outbox.send(exchange.id, lane, &bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
