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
use runtime::audit::{self, Entry, Pod};
use runtime::store::Record;
use runtime::store::format::Change;

/// The fields that `why` and `metrics` need of an audit line. A line of any release can be read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Line {
    pub time: String,
    pub event: Event,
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

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Create,
    Refusal,
    Failure,
    Reclaim,
    Stop,
    Egress,
    Delete,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Layers {
    pub pids: Option<u64>,
    pub memory: Option<u64>,
    pub egress: Option<serde::de::IgnoredAny>,
    pub secrets: Vec<Grant>,
}

/// The lines of one container, since it was last made. It has at least one.
pub struct Story {
    pub lines: Vec<Line>,
    /// Whether the container was deleted, or never came to be.
    pub is_over: bool,
}

impl Story {
    pub fn new(first: Line) -> Self {
        Self {
            is_over: matches!(first.event, Event::Refusal | Event::Failure | Event::Delete),
            lines: vec![first],
        }
    }
}

#[derive(Default)]
pub struct History {
    pub stories: Vec<Story>,
    /// The destinations of the whole pod, since one gateway serves all its containers.
    pub destinations: Vec<Destination>,
}

/// How a name fits a container. The best fit is the least.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Fit {
    Id,
    DockerName,
    Pod,
    StartOfId,
}

impl Line {
    /// The line that `create` wrote, for when the log no longer has it.
    pub fn of(record: &Record) -> Result<Self> {
        let entry = Entry::about(audit::Event::Create, record)
            .showing(&record.confined, &record.decision().changes)
            .warning(&record.decision().warnings);
        let mut line: Self = serde_json::from_value(serde_json::to_value(entry)?)?;
        let created = record.created.clamp(UNIX_EPOCH, SystemTime::now());
        line.time = humantime::format_rfc3339_micros(created).to_string();
        Ok(line)
    }

    fn pod_uid(&self) -> Option<&str> {
        self.pod.as_ref()?.uid.as_deref()
    }

    pub fn fit(&self, name: &str) -> Option<Fit> {
        let is_pod = |pod: &Pod| {
            let mut namespace = pod.namespace.iter();
            name == pod.name || namespace.any(|it| name == format!("{it}/{}", pod.name))
        };
        match self {
            _ if self.id == name => Some(Fit::Id),
            _ if self.name.as_deref() == Some(name) => Some(Fit::DockerName),
            _ if self.pod.as_ref().is_some_and(is_pod) => Some(Fit::Pod),
            _ => self.id.starts_with(name).then_some(Fit::StartOfId),
        }
    }
}

/// Shows `see` each line that contains `part`, first of the log that was rotated last and then of the present one.
fn each_line(log: &Path, part: &str, mut see: impl FnMut(Line)) -> Result<()> {
    let mut rotated = log.as_os_str().to_owned();
    rotated.push(".1");
    audit::each_line(rotated.as_ref(), |text| text.contains(part), &mut see)?;
    audit::each_line(log, |text| text.contains(part), see)
}

/// The history of the last container or pod that had `name`. It is empty if the log has no such name.
pub fn read(log: &Path, name: &str) -> Result<History> {
    let mut best: Option<(Fit, Line)> = None;
    let mut ids = BTreeSet::new();
    each_line(log, name.rsplit('/').next().unwrap_or(name), |line| {
        let is_best = |fit: &Fit| best.as_ref().is_none_or(|(best, _)| fit <= best);
        if let Some(fit) = line.fit(name).filter(is_best) {
            ids.extend(line.id.starts_with(name).then(|| line.id.clone()));
            best = Some((fit, line));
        }
    })?;
    let mut history = History::default();
    let Some((fit, last)) = best else {
        return Ok(history);
    };
    // `do` prints no id, so `why do` means the last one.
    if fit == Fit::StartOfId && ids.len() > 1 && name != "do" {
        bail!(
            "{} containers have an id that starts with {name:?}: give more of it. The last is {}",
            ids.len(),
            text::printable(&last.id)
        );
    }

    each_line(log, last.pod_uid().unwrap_or(&last.id), |mut line| {
        let is_in_pod = line.pod_uid().is_some() && line.pod_uid() == last.pod_uid();
        let destinations = std::mem::take(&mut line.destinations);
        if line.id == last.id || is_in_pod && fit == Fit::Pod {
            history.add(line);
        } else if !is_in_pod {
            return;
        }
        history.destinations.extend(destinations);
    })?;
    Ok(history)
}

/// What became of a container's placeholders since it was last made. The lines are its gateway's, which may be
/// another container's.
pub fn secret_uses(log: &Path, id: &str) -> Result<Vec<SecretUse>> {
    let mut tally = Tally::default();
    each_line(log, id, |line| {
        if line.id == id && line.event == Event::Create {
            tally = Tally::default();
        }
        let own = line.secrets.into_iter().filter(|it| it.container == id);
        own.for_each(|it| tally.add_use(it));
    })?;
    Ok(tally.take_uses())
}

impl History {
    /// It looks at no earlier line but a story's first, since a sandbox can have millions.
    fn add(&mut self, line: Line) {
        // The kubelet makes a container anew each time that it fails.
        let role = |it: &Line| it.pod.as_ref().map(|pod| pod.container.clone());
        let continues =
            |it: &&mut Story| it.lines[0].id == line.id || role(&it.lines[0]) == role(&line);
        let Some(story) = self.stories.iter_mut().find(continues) else {
            return self.stories.push(Story::new(line));
        };
        let has_same_id = story.lines[0].id == line.id;
        let has_failed = matches!(line.event, Event::Refusal | Event::Failure);
        if line.event == Event::Create || has_failed && (story.is_over || !has_same_id) {
            if line.pod.is_none() {
                self.destinations.clear();
            }
            *story = Story::new(line);
        } else if has_same_id {
            story.is_over |= line.event == Event::Delete;
            story.lines.push(line);
        }
    }
}
