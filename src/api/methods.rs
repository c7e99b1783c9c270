//! What a request can ask for, and how each is done.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use serde::Deserialize;
use serde_json::{Value, json, to_value};

use crate::earlier::EarlierSandbox;
use crate::exchange::{Exchange, OUTPUT_DROPPED};
use crate::options::Options;
use crate::wire::{Bytes, Problem, STDOUT, Size, unwrapped};
use base::error::{Context, Error, Result};
use base::log;
use base::process::{Channel, How};
use base::{units, variables};
use files::image::Cache;
use runtime::store::Store;
use sandbox::earlier::Earlier;
use sandbox::flags::{self, Globals, Selection};
use sandbox::jobs::Jobs;
use sandbox::{Caller, Home, Invocation, Sandbox, Visit, pool};

#[derive(Deserialize)]
struct Request {
    cwd: Option<Bytes>,
    environment: Option<Vec<Bytes>>,
    #[serde(flatten)]
    method: Method,
}

#[derive(Deserialize)]
#[serde(tag = "method", deny_unknown_fields)]
enum Method {
    #[serde(rename = "do")]
    Do(Do),
    #[serde(rename = "sandbox.create")]
    Create {
        name: Option<String>,
        options: Option<Options>,
    },
    #[serde(rename = "sandbox.exec")]
    Exec(Exec),
    #[serde(rename = "sandbox.spawn")]
    Spawn(Exec),
    #[serde(rename = "sandbox.jobs")]
    Jobs { name: String },
    #[serde(rename = "sandbox.logs")]
    Logs {
        name: String,
        job: String,
        #[serde(default)]
        follow: bool,
    },
    #[serde(rename = "sandbox.wait")]
    Wait { name: String, job: String },
    #[serde(rename = "sandbox.kill")]
    Kill {
        name: String,
        job: String,
        signal: Option<i32>,
    },
    #[serde(rename = "sandbox.put")]
    Put(Put),
    #[serde(rename = "sandbox.get")]
    Get(Get),
    #[serde(rename = "sandbox.ls")]
    Ls {
        name: String,
        user: Option<String>,
        path: Bytes,
    },
    #[serde(rename = "sandbox.list")]
    List {},
    #[serde(rename = "sandbox.delete")]
    Delete { name: String },
    #[serde(rename = "sandbox.stop")]
    Stop { name: String },
    #[serde(rename = "sandbox.start")]
    Start { name: String },
    #[serde(rename = "sandbox.snapshot")]
    Snapshot { name: String, image: String },
    #[serde(rename = "sandbox.fork")]
    Fork { name: String, count: u32 },
    #[serde(rename = "sandbox.publish")]
    Publish { name: String, port: String },
    #[serde(rename = "sandbox.prune")]
    PruneSandboxes { older_than: Option<String> },
    #[serde(rename = "pool.fill")]
    Fill { name: String, options: Options },
    #[serde(rename = "pool.list")]
    ListPools {},
    #[serde(rename = "pool.drain")]
    Drain { name: String },
    #[serde(rename = "image.list")]
    ListImages {},
    #[serde(rename = "image.prune")]
    Prune {},
    #[serde(rename = "image.pull")]
    Pull { image: String },
    #[serde(rename = "image.save")]
    Save { image: String, target: Bytes },
    #[serde(rename = "image.remove")]
    Remove { image: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Do {
    command: Vec<Bytes>,
    terminal: Option<Size>,
    options: Option<Options>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Exec {
    name: String,
    user: Option<String>,
    command: Vec<Bytes>,
    terminal: Option<Size>,
    options: Option<Options>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Put {
    name: String,
    user: Option<String>,
    path: Bytes,
    source: Option<Bytes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Get {
    name: String,
    user: Option<String>,
    path: Bytes,
    target: Option<Bytes>,
    #[serde(default)]
    only_file: bool,
}

type Answer = Result<Value, Problem>;

/// Call it in a thread that serves nothing else.
pub fn answer(request: Value, globals: Globals, exchange: &Exchange, steering: Channel) -> Answer {
    let request = Request::deserialize(request).map_err(Problem::invalid)?;
    if let Some(Bytes(folder)) = request.cwd {
        // From here on this thread has a working folder of its own, which its children inherit.
        unshare(CloneFlags::CLONE_FS)?;
        std::env::set_current_dir(&folder).with_context(|| format!("enter {folder:?}"))?;
    }
    let callers = &request.environment.map_or_else(variables::own, unwrapped);
    let runtime = &globals(&Selection::default())?;
    let (store, visit) = (&runtime.store, Visit::new(runtime, callers));
    let serving = Serving {
        globals,
        store,
        callers,
        visit,
        exchange,
        steering,
    };
    Ok(match request.method {
        Method::Do(request) => serving.once(request)?,
        Method::Create { name, options } => serving.create(name, options.unwrap_or_default())?,
        Method::Exec(request) => serving.exec(request)?,
        Method::Spawn(request) => serving.spawn(request)?,
        Method::Jobs { name } => to_value(Jobs::of(store, &name)?.list()?)?,
        Method::Logs { name, job, follow } => {
            let (job, cancel) = (Jobs::of(store, &name)?.get(&job)?, serving.steering.as_fd());
            json!({"dropped": job.logs(&mut exchange.output(STDOUT), follow, Some(cancel))?})
        }
        Method::Wait { name, job } => {
            let job = Jobs::of(store, &name)?.get(&job)?;
            to_value(job.wait(Some(serving.steering.as_fd()))?)?
        }
        Method::Kill { name, job, signal } => {
            let job = Jobs::of(store, &name)?.get(&job)?;
            to_value(job.kill(signal.unwrap_or(libc::SIGTERM))?)?
        }
        Method::Put(request) => serving.put(request)?,
        Method::Get(request) => serving.get(request)?,
        Method::Ls { name, user, path } => match serving.open(visit.to_read(), &name, user)? {
            Opened::Ours(sandbox) => to_value(sandbox.list(path.0)?)?,
            Opened::Earlier(sandbox) => sandbox.list(path.0)?,
        },
        Method::List {} => to_value(sandbox::list(store)?)?,
        Method::Delete { name } => to_value(sandbox::delete(store, &name)?)?,
        Method::Stop { name } => to_value(sandbox::stop(store, &name)?)?,
        Method::Start { name } => to_value(sandbox::start(visit, &name)?)?,
        Method::Snapshot { name, image } => {
            json!({"digest": sandbox::snapshot(store, &name, &image)?})
        }
        Method::Fork { name, count } => {
            json!({"names": serving.hand_over(sandbox::fork(visit, &name, count)?)?})
        }
        Method::Publish { name, port } => {
            let port = flags::port(&port).map_err(Problem::invalid)?;
            to_value(sandbox::publish(visit, &name, port)?)?
        }
        Method::PruneSandboxes { older_than } => {
            let age = older_than.as_deref().map(units::duration).transpose();
            to_value(sandbox::prune(
                store,
                age.map_err(Problem::invalid)?.unwrap_or_default(),
            )?)?
        }
        Method::Fill { name, options } => {
            let flags: flags::Fill = options.parse(Some(name))?;
            to_value(flags.run(globals, callers)?)?
        }
        Method::ListPools {} => to_value(pool::list(store)?)?,
        Method::Drain { name } => to_value(pool::drain(store, &name)?)?,
        Method::ListImages {} => to_value(Cache::open()?.list()?)?,
        Method::Prune {} => to_value(Cache::open()?.prune()?)?,
        Method::Pull { image } => json!({"digest": sandbox::pull_image(runtime, &image)?}),
        Method::Save { image, target } => {
            to_value(sandbox::save_image(&image, target.0.as_ref())?)?
        }
        Method::Remove { image } => to_value(pool::remove_image(store, &image)?)?,
    })
}

/// What every method has to work with.
struct Serving<'a> {
    globals: Globals<'a>,
    store: &'a Store,
    /// The client's environment.
    callers: &'a [OsString],
    visit: Visit<'a>,
    exchange: &'a Exchange,
    steering: Channel,
}

enum Opened<'a> {
    Ours(Box<Sandbox>),
    Earlier(EarlierSandbox<'a>),
}

impl<'a> Serving<'a> {
    fn open(
        &self,
        visit: Visit,
        name: &'a str,
        user: Option<String>,
    ) -> Result<Opened<'a>, Problem> {
        if let Ok(Some(binary)) = Earlier::of_sandbox(self.store, name) {
            return Ok(Opened::Earlier(EarlierSandbox {
                binary,
                store: self.store,
                name,
                user,
                exchange: self.exchange,
            }));
        }
        let has_user = user.is_some();
        let sandbox = Sandbox::open(visit, name, user).map_err(|error| {
            let mut problem = Problem::from(error);
            let is_users = has_user && Sandbox::open(visit, name, None).is_ok();
            problem.field = is_users.then_some("user");
            problem
        })?;
        Ok(Opened::Ours(sandbox.into()))
    }

    fn create(self, name: Option<String>, options: Options) -> Answer {
        let flags: flags::Create = options.parse(name)?;
        let name = flags.run(self.globals, self.callers, nix::unistd::getpid())?;
        Ok(json!({"name": self.hand_over(vec![name])?[0]}))
    }

    /// If the request was cancelled meanwhile, nobody would know of the new sandboxes.
    fn hand_over(&self, names: Vec<String>) -> Result<Vec<String>, Problem> {
        if self.exchange.is_cancelled() {
            names
                .iter()
                .try_for_each(|it| sandbox::delete(self.store, it))?;
            return Err(Problem::cancelled());
        }
        Ok(names)
    }

    /// A process with threads can't be a sandbox's parent, so this `do` has a supervisor.
    fn once(self, request: Do) -> Answer {
        let flags: flags::Do = request.options.unwrap_or_default().parse(None)?;
        let (id, is_claimed) = (&sandbox::new_id("do"), flags.from_pool.is_some());
        let invocation = flags.invocation(words_of(request.command)?);
        flags.make(self.globals, id, self.callers)?;
        let home = Home::get(self.store, id)?;
        let answer = self.run(id, None, invocation, request.terminal);
        if !is_claimed || answer.is_err() {
            home.delete().unwrap_or_else(log::warn);
        }
        answer
    }

    fn exec(self, request: Exec) -> Answer {
        let flags: flags::Exec = request.options.unwrap_or_default().parse(None)?;
        let invocation = flags.invocation(words_of(request.command)?, self.callers)?;
        if invocation.shell.is_some() && request.terminal.is_some() {
            return Err(Problem::invalid("a shell session has no terminal"));
        }
        self.run(&request.name, request.user, invocation, request.terminal)
    }

    fn spawn(self, request: Exec) -> Answer {
        let flags: flags::Exec = request.options.unwrap_or_default().parse(None)?;
        let invocation = flags.invocation(words_of(request.command)?, self.callers)?;
        if invocation.shell.is_some() || request.terminal.is_some() {
            return Err(Problem::invalid(
                "a job has neither a shell session nor a terminal",
            ));
        }
        let name = &request.name;
        match self.open(self.visit, name, request.user)? {
            _ if self.exchange.is_cancelled() => Err(Problem::cancelled()),
            Opened::Ours(sandbox) => Ok(json!({"job": sandbox.spawn(invocation)?})),
            Opened::Earlier(_) => {
                Err(Error::new(format!("an earlier release made {name}, so it has no jobs")).into())
            }
        }
    }

    fn run(
        self,
        name: &'a str,
        user: Option<String>,
        mut invocation: Invocation,
        terminal: Option<Size>,
    ) -> Answer {
        let sandbox = match self.open(self.visit, name, user)? {
            _ if self.exchange.is_cancelled() => return Err(Problem::cancelled()),
            Opened::Ours(sandbox) => sandbox,
            Opened::Earlier(it) => {
                return Ok(it.exec(invocation, terminal.is_some(), self.steering)?);
            }
        };
        invocation.counts_denials = true;
        let caller = |streams| Caller::remote(streams, terminal.map(Into::into), self.steering);
        let run = |streams| sandbox.exec(invocation, caller(streams));
        // A terminal's input has no end but ^D, and after half a line it takes two.
        let end: &[u8] = terminal.map_or(b"", |_| b"\x04\x04");
        let (mut report, is_whole) = self.exchange.with_streams(end, run)?;
        if !is_whole && report.ending.how != How::Timeout {
            report.ending = report.ending.because(How::Timeout, OUTPUT_DROPPED);
        }
        report.warnings.iter().for_each(log::warn);
        let mut value = to_value(&report)?;
        value["status"] = report.ending.status().into();
        Ok(value)
    }

    fn put(self, request: Put) -> Answer {
        let (path, input) = (request.path.0, &mut self.exchange.input());
        let source = request.source.as_ref().map(|it| Path::new(&it.0));
        match (self.open(self.visit, &request.name, request.user)?, source) {
            (Opened::Ours(sandbox), Some(source)) => sandbox.put(source, path)?,
            (Opened::Ours(sandbox), None) => sandbox.put_from(input, path)?,
            (Opened::Earlier(sandbox), _) => sandbox.put(source, path)?,
        }
        Ok(Value::Null)
    }

    fn get(self, request: Get) -> Answer {
        let (path, only_file) = (request.path.0, request.only_file);
        let target = request.target.as_ref().map(|it| Path::new(&it.0));
        let output = &mut self.exchange.output(STDOUT);
        match (
            self.open(self.visit.to_read(), &request.name, request.user)?,
            target,
        ) {
            (Opened::Ours(sandbox), Some(target)) => sandbox.get(path, target, only_file, false)?,
            (Opened::Ours(sandbox), None) => sandbox.get_into(path, output, only_file)?,
            (Opened::Earlier(sandbox), _) => sandbox.get(path, target, only_file, output)?,
        }
        Ok(Value::Null)
    }
}

fn words_of(command: Vec<Bytes>) -> Result<Vec<OsString>, Problem> {
    let words = Some(unwrapped(command)).filter(|it| !it.is_empty());
    words.ok_or_else(|| Problem::invalid("the command is empty"))
}
