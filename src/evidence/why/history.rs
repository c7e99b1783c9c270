//! Reads one container's story, or one pod's, back from the audit log.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Deserialize;

use base::error::{Result, bail};
use base::text;
use egress::secret::Grant;
use egress::tally::{Destination, SecretUse, Tally};
use policy::{BackendKind, Tier};
use runtime::audit::{self, Entry, Event, Pod};
use runtime::store::Record;
use runtime::store::format::Change;

/// What is needed of a line. One of any release can be read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Line {
    pub time: String,
    pub event: String,
    pub id: String,
    pub name: Option<String>,
    pub pod: Option<Pod>,
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    pub profile: Option<String>,
    pub raised_from: Option<Tier>,
    pub layers: Option<Layers>,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
    pub reason: Option<String>,
    pub exit_status: Option<u8>,
    pub oom_killed: Option<bool>,
    pub hit_process_cap: bool,
    pub destinations: Vec<Destination>,
    pub secrets: Vec<SecretUse>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Layers {
    pub pids: Option<u64>,
    pub memory: Option<u64>,
    pub egress: Option<serde::de::IgnoredAny>,
    pub secrets: Vec<Grant>,
}

/// The lines of one container, since it was last made.
pub type Story = Vec<Line>;

pub fn is_over(story: &[Line]) -> bool {
    (0..).zip(story).any(|(index, line)| line.ends(index))
}

#[derive(Default)]
pub struct History {
    pub stories: Vec<Story>,
    /// Those of its whole pod, since one gateway serves them all.
    pub destinations: Vec<Destination>,
    /// Of each story, while the log is read.
    are_over: Vec<bool>,
}

impl Line {
    /// The line that `create` wrote, for when the log no longer has it.
    pub fn of(record: &Record) -> Result<Self> {
        let entry = Entry::about(Event::Create, record)
            .showing(&record.confined, &record.decision().changes)
            .warning(&record.decision().warnings);
        let time =
            humantime::format_rfc3339_micros(record.created.clamp(UNIX_EPOCH, SystemTime::now()))
                .to_string();
        Ok(Self {
            time,
            ..serde_json::from_value(serde_json::to_value(entry)?)?
        })
    }

    /// Whether a story is over once it has this line at `index`.
    fn ends(&self, index: usize) -> bool {
        self.event == "delete"
            || index == 0 && ["refusal", "failure"].contains(&self.event.as_str())
    }

    fn pod_uid(&self) -> Option<&str> {
        self.pod.as_ref()?.uid.as_deref()
    }

    /// How well `name` fits. The best is the lowest.
    pub fn rank(&self, name: &str) -> Option<u8> {
        let is_pod = |pod: &Pod| {
            name == pod.name
                || pod
                    .namespace
                    .as_ref()
                    .is_some_and(|it| name == format!("{it}/{}", pod.name))
        };
        [
            self.id == name,
            self.name.as_deref() == Some(name),
            self.pod.as_ref().is_some_and(is_pod),
            self.id.starts_with(name),
        ]
        .iter()
        .position(|&fits| fits)
        .map(|it| it as u8)
    }
}

/// The log, after the one that was rotated last.
fn each_line(log: &Path, part: &str, mut see: impl FnMut(Line)) -> Result<()> {
    let mut rotated = log.as_os_str().to_owned();
    rotated.push(".1");
    [rotated.as_ref(), log]
        .into_iter()
        .try_for_each(|path| audit::each_line(path, |text| text.contains(part), &mut see))
}

/// `None` if the log has nothing by that name. Of several that have had it, this is the last.
pub fn read(log: &Path, name: &str) -> Result<Option<History>> {
    let (mut best, mut ids): (Option<(u8, Line)>, _) = (None, BTreeSet::new());
    each_line(log, name.rsplit('/').next().unwrap_or(name), |line| {
        if let Some(rank) = line
            .rank(name)
            .filter(|rank| best.as_ref().is_none_or(|(best, _)| rank <= best))
        {
            ids.extend(line.id.starts_with(name).then(|| line.id.clone()));
            best = Some((rank, line));
        }
    })?;
    let Some((rank, last)) = best else {
        return Ok(None);
    };
    // `do` prints no id.
    if rank == 3 && ids.len() > 1 && name != "do" {
        bail!(
            "{} containers have an id that starts with {name:?}: give more of it. The last is {}",
            ids.len(),
            text::printable(&last.id)
        );
    }

    let mut history = History::default();
    each_line(log, last.pod_uid().unwrap_or(&last.id), |mut line| {
        let is_in_pod = line.pod_uid().is_some() && line.pod_uid() == last.pod_uid();
        let destinations = std::mem::take(&mut line.destinations);
        if line.id == last.id || is_in_pod && rank == 2 {
            history.add(line);
        } else if !is_in_pod {
            return;
        }
        history.destinations.extend(destinations);
    })?;
    Ok(Some(history))
}

/// What became of a container's placeholders since it was last made. The lines are its gateway's, which may be
/// another container's.
pub fn secret_uses(log: &Path, id: &str) -> Result<Vec<SecretUse>> {
    let mut tally = Tally::default();
    each_line(log, id, |line| {
        if line.id == id && line.event == "create" {
            tally = Tally::default();
        }
        line.secrets
            .into_iter()
            .filter(|it| it.container == id)
            .for_each(|it| tally.add_use(it));
    })?;
    Ok(tally.take_uses())
}

impl History {
    /// It looks at no earlier line but a story's first, since a sandbox can have millions.
    fn add(&mut self, line: Line) {
        // The kubelet makes a container anew each time that it fails.
        let role = |it: &Line| it.pod.as_ref().map(|pod| pod.container.clone());
        let index = self
            .stories
            .iter()
            .position(|it| it[0].id == line.id || role(&it[0]) == role(&line));
        let Some(index) = index else {
            self.are_over.push(line.ends(0));
            return self.stories.push(vec![line]);
        };
        let (story, is_over) = (&mut self.stories[index], &mut self.are_over[index]);
        let is_first = ["create", "refusal", "failure"].contains(&line.event.as_str());
        if is_first && (line.event == "create" || *is_over || line.id != story[0].id) {
            story.clear();
            *is_over = false;
            if line.pod.is_none() {
                self.destinations.clear();
            }
        }
        if story.first().is_none_or(|it| it.id == line.id) {
            *is_over |= line.ends(story.len());
            story.push(line);
        }
    }
}
