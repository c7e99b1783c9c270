//! Why a container failed, from the audit log and, while it is there, its state.

mod findings;
pub(super) mod history;
mod reasons;
mod suggest;

use serde::Serialize;

use self::findings::{Case, Finding};
pub(super) use self::history::secret_uses;
use self::history::{Event, History, Line, Story};
use self::suggest::Suggestion;
use super::verify::roots;
use base::error::{Result, bail, ensure};
use egress::secret::Grant;
use egress::tally::SecretUse;
use linux::host;
use policy::{BackendKind, Tier};
use runtime::audit::{self, Pod};
use runtime::container::{self, Runtime, Status};

#[derive(Serialize)]
pub struct Answer {
    /// The one container, or each container of a pod.
    pub containers: Vec<Account>,
    pub suggestion: Suggestion,
}

#[derive(Serialize)]
pub struct Account {
    pub id: String,
    pub created: String,
    pub name: Option<String>,
    pub pod: Option<Pod>,
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    pub profile: Option<String>,
    /// `None` once it is gone.
    pub status: Option<Status>,
    pub exit_status: Option<u8>,
    pub outcome: String,
    pub findings: Vec<Finding>,
    pub secrets: Vec<Grant>,
    pub secret_uses: Vec<SecretUse>,
}

impl Answer {
    pub fn has_findings(&self) -> bool {
        self.containers.iter().any(|it| !it.findings.is_empty())
    }
}

pub fn times(count: u64) -> String {
    match count {
        1 => "once".into(),
        _ => format!("{count} times"),
    }
}

pub fn answer(runtime: &Runtime, name: &str) -> Result<Answer> {
    ensure!(!name.is_empty(), "the name is empty");
    let log = audit::path(&runtime.audit_log());
    let stores = roots::all(&runtime.store);
    let mut history = match &log {
        Some(log) => history::read(log, name)?,
        None => History::default(),
    };
    if history.stories.is_empty() {
        let lines = roots::records(&stores).flat_map(|record| Line::of(&record));
        let named = lines.filter(|line| line.fit(name).is_some());
        history.stories.extend(named.map(Story::new));
    }
    if history.stories.is_empty() {
        let place = match log {
            Some(log) => format!("{} or the state folders", log.display()),
            None => "the state folders, and the audit log is off".into(),
        };
        let hint = host::is_rootless().then_some(". Root's are root's to ask about");
        bail!("nothing goes by {name:?} in {place}{}", hint.unwrap_or(""));
    }
    // The denials are the whole pod's, so only its first container lists them.
    let mut denied = egress::tally::denials(&history.destinations);
    let (mut containers, mut had_list) = (Vec::new(), false);
    for Story { mut lines, is_over } in history.stories {
        let mut searched = stores.iter().filter(|_| !is_over);
        let live = searched.find_map(|store| store.find(&lines[0].id).ok()?);
        if let Some(live) = live.as_ref().filter(|_| lines[0].event != Event::Create) {
            lines.insert(0, Line::of(&live.record)?);
        }
        let mut layers = lines.iter().flat_map(|line| &line.layers);
        had_list |= layers.any(|it| it.egress.is_some());
        let secrets = Vec::from_iter(lines[0].layers.iter().flat_map(|it| it.secrets.clone()));
        let secret_uses = match &log {
            Some(log) if !secrets.is_empty() => secret_uses(log, &lines[0].id)?,
            _ => Vec::new(),
        };
        let case = Case {
            story: &lines,
            live: live.as_ref(),
            denied: std::mem::take(&mut denied),
            secret_uses,
            policy: runtime.policy_path(),
        };
        containers.push(Account::of(case, secrets)?);
    }
    Ok(Answer {
        containers,
        suggestion: suggest::suggest(&history.destinations, had_list),
    })
}

impl Account {
    fn of(case: Case, secrets: Vec<Grant>) -> Result<Self> {
        let first = &case.story[0];
        let status = case.live.map(container::status).transpose()?;
        let status = status.map(|(status, _)| status);
        let logged = case.story.iter().find_map(|it| it.exit_status);
        let exit_status = logged.or_else(|| case.live?.folder.exit_status());
        let outcome = match (first.event, exit_status, status) {
            (Event::Refusal, ..) => "it was refused, and never ran".into(),
            (Event::Failure, ..) => "it could not start".into(),
            (_, Some(code), _) => format!("it ended with status {code}"),
            (_, None, None | Some(Status::Stopped)) => {
                "it has ended, with a status that only its engine knows".into()
            }
            (_, None, Some(status)) => format!("it is {status}"),
        };
        Ok(Self {
            id: first.id.clone(),
            created: first.time.clone(),
            name: case.story.iter().find_map(|it| it.name.clone()),
            pod: first.pod.clone(),
            tier: first.tier,
            backend: first.backend,
            profile: first.profile.clone(),
            status,
            exit_status,
            outcome,
            findings: case.findings(exit_status == Some(0)),
            secrets,
            secret_uses: case.secret_uses,
        })
    }
}
