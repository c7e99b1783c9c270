//! Answers a sandbox's users.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use super::save::is_paused;
use super::watch::{DELETED, end};
use super::{Boot, End, Next, Supervisor};
use crate::home::{Call, Notice};
use crate::kept::UNSAVED;
use crate::{Description, Port};
use base::error::{Cause, Context, Result, ensure, unless};
use base::mirror::Mirror;
use base::process::{Channel, How};
use bundle::ContainerPath;

/// A user is Stockade itself, and sends each call whole.
const USER_PATIENCE: Duration = Duration::from_secs(10);

const STOPPED: &str = "the sandbox was stopped";
const SEALED: &str = "the sandbox had no processes, and was started again to share its files with a fork or a snapshot";
const UNRESPONSIVE: &str =
    "the sandbox stopped answering. Its processes are gone, and its files are kept";

impl Supervisor<'_> {
    /// `ready` is for the users, and then for the published ports.
    pub(super) fn serve_users(
        &mut self,
        has_new: bool,
        ready: &[bool],
        boot: &mut Boot,
    ) -> Option<End> {
        let (users, ports) = ready.split_at(self.users.len());
        self.published.serve(ports, &boot.launched.container);
        let mut speakers = (0..users.len()).rev().filter(|&it| users[it]);
        let end = speakers.find_map(|index| self.hear(index, boot));
        let bound = |user| Channel::from(user).bounded(usize::MAX, USER_PATIENCE);
        // A user who is still waiting gets the next container.
        match (has_new && end.is_none()).then(|| self.listener.accept()) {
            Some(Ok((user, _))) => {
                self.is_undisturbed = self.users.is_empty();
                self.users.extend(bound(user));
            }
            // It has no descriptor left, until a user leaves.
            Some(Err(_)) => std::thread::sleep(Duration::from_millis(10)),
            None => {}
        }
        self.is_undisturbed &= self.published.is_idle();
        end
    }

    fn hear(&mut self, index: usize, boot: &mut Boot) -> Option<End> {
        let notice = match self.users[index].receive().ok().flatten() {
            None => {
                self.users.remove(index);
                let is_over = self.description.is_read_only && self.users.is_empty();
                return end(
                    How::Failed,
                    "the sandbox was started only to be read",
                    Next::Stop,
                )
                .filter(|_| is_over);
            }
            Some(Call::Use) => Notice::Done(self.admit_user(boot)),
            Some(Call::Claim(description)) => Notice::Done(self.be_claimed(*description, boot)),
            Some(Call::Publish(port)) => self
                .publish(port, boot)
                .map_or_else(|it| Notice::Done(Err(it)), Notice::Published),
            Some(Call::Save { owner, is_at_rest }) if is_at_rest && self.may_seal(boot) => {
                return end(
                    How::Failed,
                    SEALED,
                    Next::Seal(owner.into(), self.users.remove(index)),
                );
            }
            Some(Call::Save { owner, .. }) => Notice::Done(self.save_for(owner.as_ref(), boot)),
            Some(Call::Stop) => match self.save_for_last(boot) {
                Ok(()) => return end(How::Failed, STOPPED, Next::Stop),
                failed => {
                    Notice::Done(failed.context("it still runs, since its root can't be saved"))
                }
            },
            Some(Call::Survived) => {
                boot.survived = boot.launched.container.record.cgroup.oom_kills();
                return None;
            }
            // A paused init can't answer.
            Some(Call::Restart) if is_paused(&boot.launched.container) => return None,
            Some(Call::Restart) => return boot.restart(How::Failed, UNRESPONSIVE),
            Some(Call::Delete(status)) => {
                boot.launched.status = status;
                return end(How::Failed, DELETED, Next::Delete);
            }
        };
        // Hanging up keeps it from waiting for an answer that won't come.
        if self.users[index].send(&notice).is_err() {
            self.users.remove(index);
        }
        None
    }

    fn admit_user(&mut self, boot: &mut Boot) -> Result<()> {
        boot.has_been_used = true;
        if let Some(bound) = &mut boot.layout.bound {
            // If it has outgrown its disk, the next look stops it.
            bound
                .look(true)
                .inspect_err(|_| *bound.due() = Some(Instant::now()))?;
        }
        let held = self.kept.iter().filter(|_| boot.layout.layer.is_some());
        held.into_iter().try_for_each(|it| it.mark(UNSAVED, true))
    }

    /// Gives a pool's member the name and the options of a claim, or changes nothing.
    fn be_claimed(&mut self, wanted: Description, boot: &mut Boot) -> Result<()> {
        ensure!(
            self.description.pool.is_some(),
            "the pool's member {} is taken",
            self.home.id
        );
        // A command is about to come, and the disk can grow while the claim goes on.
        boot.layout
            .bound
            .iter_mut()
            .for_each(|it| *it.due() = Some(Instant::now()));
        let (description, stored) = (
            std::mem::replace(&mut self.description, wanted),
            self.stored.clone(),
        );
        let (it, mut options) = (&self.description, self.stored.options.clone().back());
        options
            .env
            .extend(it.env.iter().skip(description.env.len()).cloned());
        let cwd = it
            .cwd
            .as_ref()
            .map(|it| ContainerPath::new(&it.to_string_lossy()));
        options.workdir = cwd.or(options.workdir);
        self.stored.options = Mirror::of(&options);
        (self.stored.idle_timeout, self.stored.owner) = (it.idle_timeout, it.owner.clone());
        let (link, name) = (self.runtime.store.path(&it.name), it.name.clone());
        // The link comes last, so that no name ever leads to a member that another claim could get.
        let claimed = self.take_name(boot).and_then(|()| {
            let linked = unless(&[libc::EEXIST], symlink(&self.home.id, link?))?;
            let taken = || format!("there is a sandbox or a container called {name} already");
            Ok(linked.ok_or_else(|| Cause::NameTaken(taken()))?)
        });
        if claimed.is_err() {
            (self.description, self.stored) = (description, stored);
            self.take_name(boot)?;
        }
        claimed
    }

    /// Records its description. The member that a `do` has claimed stays under its id, and so is not stored.
    fn take_name(&mut self, boot: &Boot) -> Result<()> {
        let name = &self.description.name;
        if let Some(kept) = self
            .kept
            .as_mut()
            .filter(|it| it.name != *name && crate::caller_of(name).is_none())
        {
            kept.forget()?;
            kept.rename(&self.runtime.store, name)?;
        }
        self.store(boot)
            .and_then(|()| self.home.describe(&self.description))
    }

    fn publish(&mut self, asked: Port, boot: &Boot) -> Result<Port> {
        let is_same =
            |it: &&Port| it.sandbox == asked.sandbox && [0, it.host].contains(&asked.host);
        if let Some(&port) = self.stored.ports.iter().find(is_same) {
            return Ok(port);
        }
        let (port, before) = (self.published.listen(asked)?, self.stored.clone());
        self.stored.ports.push(port);
        self.stored
            .fixed_ports
            .extend(Some(asked.host).filter(|&it| it > 0));
        if let Err(error) = self.store(boot) {
            self.stored = before;
            self.published.withdraw();
            return Err(error);
        }
        self.description.ports.push(port);
        self.home.describe(&self.description).map(|()| port)
    }
}
