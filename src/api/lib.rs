//! `stockade api`: the protocol that every SDK speaks, on the standard streams. `docs/api.md` specifies it.
//!
//! One thread reads the client's frames, and never waits for a request. Each request has a thread of its own, which
//! reaches the client through its `exchange`. A new request is a variant of `Method`, in `methods`.

mod earlier;
mod exchange;
mod methods;
mod options;
mod wire;

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::BufReader;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, Builder, Scope};
use std::time::{Duration, Instant};

use nix::sys::wait::{WaitPidFlag, waitpid};
use rustix::stdio::{dup2_stdin, dup2_stdout, stdin, stdout};
use serde_json::{Value, json};

use base::error::{Error, Result, bail};
use base::log;
use base::process::{descriptors, null};
use exchange::Exchange;
use sandbox::flags::Globals;
use wire::{Frame, Heard, Kind, MESSAGE, MOST_REQUESTS, Outbox, Problem, Said, lock};

/// How long a supervisor that has ended may remain a zombie.
const REAPING: Duration = Duration::from_secs(1);
/// How long requests get to end once the client has gone.
const LAST_CALL: Duration = Duration::from_secs(5);

type Threads<'s, 'env> = &'s Scope<'s, 'env>;

struct Server<'a> {
    globals: Globals<'a>,
    outbox: Arc<Outbox>,
    in_flight: Mutex<HashMap<u32, Arc<Exchange>>>,
}

/// Exits when the client has gone, since a thread that is blocked can't be joined.
pub fn serve(globals: Globals) -> Result<Infallible> {
    linux::host::protect_binary()?;
    if let Some(usual) = descriptors::raise_limit().current {
        descriptors::LIMIT_OF_JOBS.get_or_init(|| usual);
    }
    // No child and no path such as `/dev/stdin` may lead to the protocol's streams.
    let input = File::from(stdin().try_clone_to_owned()?);
    let output = File::from(stdout().try_clone_to_owned()?);
    dup2_stdin(null()?)?;
    dup2_stdout(null()?)?;
    rustix::io::ioctl_fionbio(&input, false)?;
    rustix::io::ioctl_fionbio(&output, false)?;

    let (gone, departure) = mpsc::channel();
    let outbox = Outbox {
        output: Mutex::new(output),
        gone: gone.clone(),
    };
    let server = &Server {
        globals,
        outbox: Arc::new(outbox),
        in_flight: Mutex::default(),
    };
    let hello = json!({"type": "hello", "versions": [1], "release": env!("CARGO_PKG_VERSION")});
    server.outbox.say(0, &hello);
    thread::scope(|scope| {
        let listen = move || gone.send(server.listen(input, scope));
        Builder::new().spawn_scoped(scope, listen)?;
        let ended = loop {
            reap_orphans();
            if let Ok(ended) = departure.recv_timeout(REAPING) {
                break ended;
            }
        };
        lock(&server.in_flight).values().for_each(|it| it.cancel());
        let started = Instant::now();
        // Each request holds the outbox until it has answered.
        while Arc::strong_count(&server.outbox) > 1 && started.elapsed() < LAST_CALL {
            thread::sleep(Duration::from_millis(5));
        }
        std::process::exit(ended.map_err(log::error).is_err().into())
    })
}

/// Call it in the main thread. The kernel gives that thread the children of each thread that ends, and
/// `__WNOTHREAD` leaves alone those of the requests that still run.
fn reap_orphans() {
    let flags = WaitPidFlag::WNOHANG | WaitPidFlag::__WNOTHREAD;
    while waitpid(None, Some(flags)).is_ok_and(|it| it.pid().is_some()) {}
}

impl Server<'_> {
    /// Returns at the end of the input, or once the client has broken the protocol.
    fn listen<'s>(&'s self, input: File, scope: Threads<'s, '_>) -> Result<()> {
        let input = &mut BufReader::new(input);
        let mut listen = || {
            while let Some(frame) = Frame::read(input)? {
                self.hear(frame, scope)?;
            }
            Ok(())
        };
        let complaint = |error: &Error| Said::Error(Problem::invalid(error));
        listen().inspect_err(|error| self.outbox.say(0, &complaint(error)))
    }

    fn hear<'s>(&'s self, frame: Frame, scope: Threads<'s, '_>) -> Result<()> {
        let Frame { id, lane, payload } = frame;
        let exchange = lock(&self.in_flight).get(&id).cloned();
        if lane != MESSAGE {
            return exchange.map_or(Ok(()), |it| it.take_input(&payload));
        }
        let begun = match (exchange, serde_json::from_slice(&payload)) {
            (Some(_), Ok(Heard::Request(_))) => bail!("the id {id} is in use"),
            (Some(exchange), message) => return exchange.steer(message?),
            (None, Ok(Heard::Request(request))) => self.begin(id, request, scope),
            // It has crossed the request's answer.
            (None, Ok(_)) => Ok(()),
            (None, Err(error)) => Err(Problem::invalid(error)),
        };
        if let Err(problem) = begun {
            lock(&self.in_flight).remove(&id);
            self.outbox.say(id, &Said::Error(problem));
        }
        Ok(())
    }

    fn begin<'s>(&'s self, id: u32, request: Value, scope: Threads<'s, '_>) -> Result<(), Problem> {
        if lock(&self.in_flight).len() >= MOST_REQUESTS {
            let message = format!("at most {MOST_REQUESTS} requests can be in flight");
            return Err(Problem::new(Kind::Busy, message));
        }
        let (exchange, steering) = Exchange::new(id, self.outbox.clone())?;
        lock(&self.in_flight).insert(id, exchange.clone());
        let answer = move || {
            let warned = exchange.clone();
            log::divert_warnings(move |message| warned.say(&Said::Warning { message }));
            let answer = match methods::answer(request, self.globals, &exchange, steering) {
                Ok(value) => Said::Result { value },
                Err(_) if exchange.is_cancelled() => Said::Error(Problem::cancelled()),
                Err(problem) => Said::Error(problem),
            };
            // The client may use the id again as soon as it has the answer.
            lock(&self.in_flight).remove(&id);
            exchange.say(&answer);
        };
        Builder::new().spawn_scoped(scope, answer)?;
        Ok(())
    }
}
