//! One session of the host's: its first request says what it is.

use std::os::fd::AsFd;

use nix::sys::prctl;
use nix::unistd::Pid;
use rustix::process::Rlimit;

use super::command::{self, Standby};
use super::process::{Stdio, pipe, receive, serve};
use super::{files, gvisor, is_gvisor, microvm, remains, shell, switchboard};
use base::error::{Context, Result};
use base::link::Ends;
use base::link::tunnel::{self, Goal};
use base::process::{Channel, Given, descriptors, helpers};
use base::pump::Pumps;
use runtime::backend::protocol::{Reply, Request};

pub struct Session {
    channel: Channel,
    stdio: Stdio,
    standby: Option<Standby>,
    /// In gVisor: a pid namespace and its first process, if those were made ahead.
    pub nursery: Option<(gvisor::Nursery, Channel)>,
}

impl Session {
    pub fn new(channel: Channel, stdio: Stdio) -> Self {
        Self {
            channel,
            stdio,
            standby: None,
            nursery: None,
        }
    }

    /// Also returns the ends for the link.
    pub fn with_ends() -> Result<(Self, Ends)> {
        let (control, channel) = Channel::pair()?;
        let (stdin, to_stdin) = pipe()?;
        let (from_stdout, stdout) = pipe()?;
        let (from_stderr, stderr) = pipe()?;
        let ends = Ends {
            control: control.into(),
            stdio: Some([to_stdin, from_stdout, from_stderr]),
        };
        Ok((Self::new(channel, [stdin, stdout, stderr]), ends))
    }

    /// Starts a process that serves one, with `limit` on its descriptors. A spare one makes a command's process ahead too.
    pub fn begin(is_spare: bool, limit: Rlimit) -> Result<(Ends, Pid)> {
        let (mut session, ends) = Self::with_ends()?;
        let [input, output, errors] = session.stdio.each_ref().map(AsFd::as_fd);
        let mut kept = vec![session.channel.as_fd(), input, output, errors];
        kept.extend(switchboard::door());
        let given = Given::only(&kept);
        let work = || {
            descriptors::restore_limit(limit)?;
            rustix::process::setsid()?;
            // It adopts all that a command leaves behind, and so knows what is that command's.
            prctl::set_child_subreaper(true)?;
            session.standby = is_spare
                .then(|| Standby::fork(&session.stdio[0], None).ok())
                .flatten();
            session.serve(&mut Pumps::default()).map(drop)
        };
        Ok((ends, helpers::ERRAND.start(given, work)?.release()))
    }

    /// Returns the status of its process, if it had one.
    pub fn serve(self, pumps: &mut Pumps) -> Result<u8> {
        let Self {
            channel,
            stdio,
            standby,
            nursery,
        } = self;
        let request = receive(&channel, pumps)?;
        let takes_standby = matches!(&request, Some(Request::Run(run)) if run.terminal.is_none());
        let standby = standby.and_then(|it| it.keep_if(takes_standby));
        let reply = match request {
            None => return Ok(0),
            Some(Request::Create(it)) => {
                let adds_returns = !it.has_callers_terminal;
                let process = match is_gvisor() {
                    true => gvisor::create(*it, &stdio, &channel, nursery),
                    false => microvm::create(*it, &stdio),
                };
                return serve(
                    process.and_then(|it| it.with_returns(adds_returns)),
                    channel,
                    stdio,
                    pumps,
                );
            }
            Some(Request::Exec(it)) => {
                let adds_returns = !it.has_callers_terminal;
                let process = match is_gvisor() {
                    true => gvisor::exec(*it, &channel),
                    false => microvm::exec(*it, &stdio),
                };
                return serve(
                    process.and_then(|it| it.with_returns(adds_returns)),
                    channel,
                    stdio,
                    pumps,
                );
            }
            Some(Request::Run(run)) => {
                return serve(command::start(*run, standby, &stdio), channel, stdio, pumps);
            }
            Some(Request::Shell(call)) => return shell::serve(*call, channel, stdio).map(|()| 0),
            Some(Request::Adopt(key)) => match remains::adopt(key, &channel, &stdio) {
                Ok(()) => return Ok(0),
                Err(error) => Err(error),
            },
            Some(Request::Resolver) => return microvm::host_resolver(channel),
            Some(Request::Changes { id }) => return gvisor::send_changes(&id, channel, stdio),
            Some(Request::AtRest) => super::rest::check(),
            Some(Request::Lookup(name)) => command::look_up(&name),
            Some(Request::Files(actor, order)) => {
                command::act_as(&actor).and_then(|()| files::serve(order, &channel, stdio))
            }
            Some(Request::Tunnel(port)) => {
                let [input, output, _] = stdio;
                tunnel::serve([input, output], Goal::Port(port)).map(|()| Reply::Done)
            }
            Some(Request::Forward) => {
                channel.send(&Reply::Done)?;
                let own = channel.receive()?.context("the host has left")?;
                let [input, output, _] = stdio;
                tunnel::serve([input, output], Goal::Named(&channel, own)).map(|()| Reply::Done)
            }
            Some(request) if is_gvisor() => gvisor::answer(request, &channel),
            Some(request) => microvm::answer(request),
        };
        channel
            .send(&reply.unwrap_or_else(Reply::failed))
            .map(|()| 0)
    }
}
