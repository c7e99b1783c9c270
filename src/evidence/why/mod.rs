//! Why a container failed, from the audit log and, while it is there, its state.

mod findings;
mod history;
mod suggest;

use serde::Serialize;

use self::findings::{Case, Counters, Finding};
use self::history::Line;
pub(super) use self::history::secret_uses;
use self::suggest::Suggestion;
use super::verify::roots;
use base::error::{Result, ensure};
use egress::secret::Grant;
use egress::tally::SecretUse;
use linux::host;
use policy::{BackendKind, Tier};
use runtime::audit::{self, Pod};
use runtime::container::{self, Runtime, Status};
use runtime::store::Container;

#[derive(Serialize)]
pub struct Answer {
    version: u32,
    /// One, or each of a pod's.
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
    if count == 1 {
        "once".into()
    } else {
        format!("{count} times")
    }
}

pub fn answer(runtime: &Runtime, name: &str) -> Result<Answer> {
    ensure!(!name.is_empty(), "the name is empty");
    let log = audit::path(&runtime.audit_log());
    let stores = roots::all(&runtime.store);
    let mut history = log
        .as_ref()
        .map(|log| history::read(log, name))
        .transpose()?
        .flatten()
        .unwrap_or_default();
    if history.stories.is_empty() {
        let lines = stores
            .iter()
            .flat_map(|it| it.containers())
            .flatten()
            .flat_map(|it| Line::of(&it.record));
        history.stories.extend(
            lines
                .filter(|it| it.rank(name).is_some())
                .map(|it| vec![it]),
        );
    }
    let place = log.as_ref().map_or(
        "the state folders, and the audit log is off".into(),
        |log| format!("{} or the state folders", log.display()),
    );
    let hint = if host::is_rootless() {
        ". Root's are root's to ask about"
    } else {
        ""
    };
    ensure!(
        !history.stories.is_empty(),
        "nothing goes by {name:?} in {place}{hint}"
    );
    let find = |story: &[Line]| {
        stores
            .iter()
            .filter(|_| !history::is_over(story))
            .find_map(|it| it.find(&story[0].id).ok()?)
    };
    for story in history
        .stories
        .iter_mut()
        .filter(|it| it[0].event != "create")
    {
        if let Some(live) = find(story) {
            story.insert(0, Line::of(&live.record)?);
        }
    }
    let account = |(index, story): (usize, &Vec<Line>)| {
        let live = find(story);
        let denied = egress::tally::denials(if index == 0 {
            &history.destinations
        } else {
            &[]
        });
        let counters = live
            .as_ref()
            .map(|it| &it.record.cgroup)
            .map(|it| Counters {
                oom_killed: it.oom_kills() > 0,
                hit_process_cap: it.has_hit_process_cap(),
            });
        let has_secrets = story[0]
            .layers
            .as_ref()
            .is_some_and(|it| !it.secrets.is_empty());
        let uses = log
            .as_ref()
            .filter(|_| has_secrets)
            .map(|log| secret_uses(log, &story[0].id));
        Account::of(
            Case {
                story,
                secret_uses: uses.transpose()?.unwrap_or_default(),
                counters: counters.unwrap_or_default(),
                denied,
                policy: runtime.policy_path(),
            },
            live,
        )
    };
    let had_list = history
        .stories
        .iter()
        .flatten()
        .flat_map(|it| &it.layers)
        .any(|it| it.egress.is_some());
    Ok(Answer {
        version: super::VERSION,
        containers: history
            .stories
            .iter()
            .enumerate()
            .map(account)
            .collect::<Result<_>>()?,
        suggestion: suggest::suggest(&history.destinations, had_list),
    })
}

impl Account {
    fn of(case: Case, live: Option<Container>) -> Result<Self> {
        let first = &case.story[0];
        let status = live
            .as_ref()
            .map(container::status)
            .transpose()?
            .map(|(status, _)| status);
        let exit_status = case
            .story
            .iter()
            .find_map(|it| it.exit_status)
            .or_else(|| live?.folder.exit_status());
        let outcome = match (first.event.as_str(), exit_status, status) {
            ("refusal", ..) => "it was refused, and never ran".into(),
            ("failure", ..) => "it could not start".into(),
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
            secrets: first
                .layers
                .as_ref()
                .map(|it| it.secrets.clone())
                .unwrap_or_default(),
            secret_uses: case.secret_uses,
        })
    }
}
