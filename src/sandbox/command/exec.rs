//! A command in a lasting sandbox.

use std::path::Path;

use crate::home::Call;
use crate::{Caller, Invocation, Report, Sandbox, command, disk};
use base::error::Result;
use linux::host;
use runtime::container;

impl Sandbox {
    /// Runs one command. If that is alone, the sandbox is then deleted, and nobody waits for that.
    pub fn exec(&self, invocation: Invocation, mut caller: Caller) -> Result<Report> {
        let (mut actor, is_alone) = (self.actor(), invocation.is_alone);
        if let Some(folder) = &invocation.workdir {
            let own = actor.cwd.unwrap_or_default();
            actor.cwd = Some(Path::new(&own).join(folder).into());
        }
        let mut env = self.description.env.clone();
        match &self.acting {
            Some((_, home)) => env.extend(home.clone()),
            None => actor.user = Some(container::admit(&self.container, self.account())?),
        }
        let mut report = command::run(self.parent(), invocation, actor, env, None, &mut caller)?;
        let ending = &mut report.ending;
        // Inside, a full host looks like a full disk, which a larger `--disk` would not mend.
        let is_unexplained = ending.own_status() != 0 && ending.reason.is_none();
        if is_unexplained && self.description.disk.is_some() && disk::is_host_full() {
            let data = host::DATA;
            ending.reason = Some(format!(
                "the host has no room left in {data}, so the sandbox's disk fills before it has its full size"
            ));
        }
        if is_alone {
            // It may be gone.
            let _ = self.home.call(&Call::Delete(Some(ending.own_status())));
        }
        Ok(report)
    }
}
