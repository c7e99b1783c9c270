//! A sandbox for one command, whose parent is its caller.

use std::time::Duration;

use crate::boot::Prepared;
use crate::command::{self, Parent};
use crate::format::Origin;
use crate::layout::Source;
use crate::{Caller, Home, Invocation, Recipe, Report, home};
use base::error::Result;
use base::process::{Channel, null};
use runtime::backend::protocol::init::{DIRECT, ONE};
use runtime::backend::protocol::{Account, Actor, Session};
use runtime::container::Attach;
use runtime::store::Kind;

/// Longer than a monitor gives its guest to end.
const SHUTDOWN: Duration = Duration::from_secs(15);

/// Makes the sandbox, runs the command on this process's streams, and removes the sandbox.
pub fn run_once(recipe: Recipe, mut invocation: Invocation) -> Result<Report> {
    let (store, options) = (&recipe.runtime.store, recipe.options);
    home::sweep(store);
    let image = options.obtain_image(recipe.policy, recipe.id)?;
    let source = Source {
        origin: &Origin::of(options, image.as_ref())?,
        layers: image.as_ref().map_or(&[], |it| &it.contents.layers),
        image: image.as_ref(),
        own: None,
        is_new: true,
        is_read_only: false,
    };
    // From here on no signal ends this process, so that it always cleans up.
    let mut caller = Caller::this_process(None)?;
    let make_home = || Home::make(store, recipe.id);
    let home = options.has_own_root().then(make_home).transpose()?;
    let prepared = Prepared::new(recipe, home.as_deref(), source)?;
    let layout = &prepared.layout;

    // On the host's kernel the init can be given the session itself, and no relay is needed.
    let mut attach = Attach::default();
    let direct = if layout.forecast.is_guest {
        attach.streams = [Some(null()?), Some(null()?), None];
        attach.has_link = true;
        None
    } else {
        let (ours, theirs) = Channel::pair()?;
        attach.streams = caller.shield_streams()?;
        attach.extra = Some(theirs.into());
        Some(Session::new(ours, crate::PATIENCE)?)
    };
    let mode = if direct.is_some() { DIRECT } else { ONE };
    let mut launched = prepared.launch(Kind::OneCommand, mode, attach)?;

    let (uid, gid) = layout.commands;
    let groups = layout.groups.clone();
    let actor = Actor {
        user: (layout.commands != layout.first).then_some(Account { uid, gid, groups }),
        cwd: None,
    };
    invocation.env = [options.variables().1, invocation.env].concat();
    invocation.is_alone = true;
    let parent = Parent::Caller(&launched);
    let report = command::run(parent, invocation, actor, Vec::new(), direct, &mut caller)?;
    launched.status = Some(report.ending.own_status());
    if report.has_answered {
        // A guest that ends by itself writes its files back, and a container that has ended is quicker to remove.
        if layout.forecast.is_guest {
            launched.process.signal(libc::SIGTERM)?;
        }
        launched.process.exits_within(SHUTDOWN)?;
    }
    Ok(report)
}
