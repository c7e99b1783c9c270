//! `stockade list`.

use super::Global;
use super::output::{self, Cell, Format, Page, headings, row};
use base::error::{Context, Result};
use base::log;
use runtime::container::{PROFILE_ANNOTATION, State};
use runtime::store::Store;

const COLUMNS: [&str; 9] = [
    "ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER", "TIER", "BACKEND", "PROFILE",
];

#[derive(clap::Args)]
pub struct Args {
    /// The format of the list
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let store = global.store()?;
    if let Some(root) = &global.root {
        root.metadata()
            .with_context(|| format!("open {}", root.display()))?;
    }
    // One damaged container must not hide the others.
    let load = |id: &String| {
        let described = describe(&store, id).inspect_err(|error| log::warn(error));
        described.ok().flatten()
    };
    let (states, rows): (Vec<State>, Vec<Vec<Cell>>) = store.ids()?.iter().filter_map(load).unzip();
    match args.format {
        _ if args.quiet => states.iter().try_for_each(|state| output::line(&state.id)),
        // runc prints null for none.
        Format::Json => output::json(&Some(states).filter(|states| !states.is_empty())),
        Format::Table => {
            // Where nobody uses profiles, a script finds BACKEND last.
            let has_profile = |it: &State| it.annotations.contains_key(PROFILE_ANNOTATION);
            let width = COLUMNS.len() - usize::from(!states.iter().any(has_profile));
            let all = [headings(&COLUMNS)].into_iter().chain(rows);
            Page::print_like_runc(all.map(|row| row.into_iter().take(width).collect()))
        }
    }
    .map(|()| 0)
}

/// `None` for a container that was deleted meanwhile.
fn describe(store: &Store, id: &str) -> Result<Option<(State, Vec<Cell>)>> {
    let Some(container) = store.find(id)? else {
        return Ok(None);
    };
    let mut state = State::of(&container)?;
    let uid = rustix::fs::fstat(&container.folder)?.st_uid;
    state.owner = linux::host::user_name(uid).unwrap_or(format!("#{uid}"));
    let choice = container.record.choice();
    let profile = choice.profile.as_deref().unwrap_or("-");
    let mut row = row![&state.id, state.pid, state.status, state.bundle.display()];
    row.extend(row![&state.created, &state.owner]);
    row.extend(row![choice.tier, choice.backend, profile]);
    Ok(Some((state, row)))
}
