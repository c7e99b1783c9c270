//! What in a container's story bears on its failure, most likely first, and what would fix each.

use std::path::Path;

use serde::Serialize;

use super::history::Line;
use super::times;
use base::units::show_size;
use egress::tally::{Denial, Misplaced, SecretUse};

/// The rest are in `--suggest`.
const MOST_DENIALS: usize = 10;

/// The capabilities that engines grant unasked.
const USUAL: [&str; 14] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    /// It may be the cause, and nothing shows that it is.
    pub is_guess: bool,
    pub what: String,
    pub fix: Option<String>,
}

/// What the kernel says of a container that is still there.
#[derive(Default)]
pub struct Counters {
    pub oom_killed: bool,
    pub hit_process_cap: bool,
}

pub struct Case<'a> {
    pub story: &'a [Line],
    pub counters: Counters,
    pub denied: Vec<Denial>,
    pub secret_uses: Vec<SecretUse>,
    pub policy: &'a Path,
}

fn misplaced(it: &SecretUse) -> Option<Finding> {
    let (place, fix) = match it.misplaced? {
        Misplaced::Url => ("in a URL", "Send it in a request header."),
        Misplaced::Body => ("in a body", "Send it in a request header."),
        Misplaced::OtherHost => (
            "though that is not its host",
            "If it should work there, add that host to the secret. If not, the workload tried to send it away.",
        ),
        Misplaced::Unencrypted => ("unencrypted", "It works only over HTTPS, at its own hosts."),
    };
    let what = format!(
        "the placeholder of {} went to {} {} {place}, and was not replaced",
        it.name,
        it.host,
        times(it.count)
    );
    Some(Finding {
        is_guess: false,
        kind: "secret",
        what,
        fix: Some(fix.into()),
    })
}

impl Case<'_> {
    pub fn findings(&self, has_succeeded: bool) -> Vec<Finding> {
        let mut found = Vec::from_iter(self.story.iter().filter_map(|line| self.event(line)));
        found.extend(self.limits());
        found.extend(
            self.denied
                .iter()
                .take(MOST_DENIALS)
                .map(|it| self.denial(it)),
        );
        if let more @ 1.. = self.denied.len().saturating_sub(MOST_DENIALS) {
            found.push(Finding {
                is_guess: false,
                kind: "egress",
                what: format!("{more} more were denied. --suggest lists them"),
                fix: None,
            });
        }
        found.extend(
            self.secret_uses
                .iter()
                .filter_map(misplaced)
                .take(MOST_DENIALS),
        );
        let is_settled = found
            .iter()
            .any(|it| matches!(it.kind, "memory" | "lifetime" | "timeout"));
        if !has_succeeded && !is_settled {
            found.extend(self.changes());
        }
        found.extend(self.story[0].warnings.iter().map(|it| Finding {
            is_guess: false,
            kind: "warning",
            what: it.clone(),
            fix: None,
        }));
        found
    }

    fn setting(&self, key: &str) -> String {
        let first = &self.story[0];
        let mut tables = Vec::from_iter(
            first
                .raised_from
                .into_iter()
                .chain(first.tier)
                .map(|it| format!("[tiers.{it}]")),
        );
        if let Some((name, table)) = first.profile.as_ref().zip(tables.first_mut()) {
            *table = format!("[profiles.{name}]");
        }
        format!(
            "{key} under {} in {}",
            tables.join(" and "),
            self.policy.display()
        )
    }

    fn event(&self, line: &Line) -> Option<Finding> {
        let reason = line.reason.as_deref()?;
        let (kind, what, fix) = match line.event.as_str() {
            "refusal" => {
                let (what, fix) = reason
                    .rsplit_once(".\n")
                    .map_or((reason, None), |(what, fix)| (what, Some(fix.into())));
                ("refusal", what.trim_start_matches("refused: "), fix)
            }
            "failure" => ("program", reason, None),
            "reclaim" if reason.starts_with("max_lifetime") => (
                "lifetime",
                reason,
                Some(format!("Raise {}.", self.setting("max_lifetime"))),
            ),
            "reclaim" => (
                "timeout",
                reason,
                reason
                    .split(' ')
                    .next()
                    .map(|flag| format!("Give it a longer {flag}.")),
            ),
            "egress" => (
                "gateway",
                reason,
                Some("Start the container, or its pod, anew.".into()),
            ),
            _ => return None,
        };
        Some(Finding {
            is_guess: false,
            kind,
            what: what.into(),
            fix,
        })
    }

    fn limits(&self) -> impl Iterator<Item = Finding> {
        let layers = self.story.iter().rev().find_map(|it| it.layers.as_ref());
        let change = |field: &str| {
            self.story[0]
                .changes
                .iter()
                .find(|it| it.field == field)
                .map(|it| it.change.as_str())
        };
        let at = |limit: Option<String>| limit.map(|it| format!(" of {it}")).unwrap_or_default();
        let memory = layers.and_then(|it| it.memory);
        let pids = layers.and_then(|it| it.pids);
        let was_killed =
            self.counters.oom_killed || self.story.iter().any(|it| it.oom_killed == Some(true));
        let memory = was_killed.then(|| Finding {
            is_guess: false,
            kind: "memory",
            what: format!(
                "a process was killed at the memory limit{}",
                at(memory.map(show_size))
            ),
            fix: Some(match change("linux.resources.memory.limit") {
                Some(it) if it.starts_with("lowered") => {
                    format!("Raise {}.", self.setting("memory_max"))
                }
                Some(_) => format!(
                    "Give it a limit of its own, as with --memory, or raise {}.",
                    self.setting("memory_default")
                ),
                None => "Raise its limit: --memory, or a pod's resources.limits.memory.".into(),
            }),
        });
        let was_capped =
            self.counters.hit_process_cap || self.story.iter().any(|it| it.hit_process_cap);
        let pids = was_capped.then(|| Finding {
            is_guess: false,
            kind: "processes",
            what: format!(
                "a process or a thread could not start, at the cap{}",
                at(pids.map(|it| it.to_string()))
            ),
            fix: Some(match change("linux.resources.pids.limit") {
                Some(_) => format!("Raise {}.", self.setting("pids_max")),
                None => "Raise its limit: --pids, or Docker's --pids-limit.".into(),
            }),
        });
        memory.into_iter().chain(pids)
    }

    fn denial(&self, it: &Denial) -> Finding {
        let key = ["egress_deny", "private_ranges", "local_access"]
            .into_iter()
            .find(|key| it.reason.contains(key))
            .unwrap_or("egress");
        let fix = match key {
            _ if it.reason.contains("ca_file") => format!("If a private authority signs for it, set ca_file under [gateway] in {}.", self.policy.display()),
            _ if it.reason.contains("gateway's certificate") => "Have it trust the file that SSL_CERT_FILE names. One that pins certificates can't be used with a secret's host.".into(),
_ if it.reason.contains("in an encoding") => "Have the client ask for no compression, or for gzip of the whole body.".into(),
            _ if it.reason.contains("decrypted connections") => "Have it keep fewer connections open.".into(),
            _ if it.reason.contains("secret's host") => "A secret's host takes only well-formed HTTPS requests for its own name. If it serves something else on this port, give the secret a port, as in NAME@HOST:443.".into(),
            "egress" => format!(
                "If it should reach that, add it to {}, and to any --allow or annotation. A name that leads to a private address needs private_ranges too.",
                self.setting(key)
            ),
            _ => format!("If it should reach that, change {}.", self.setting(key)),
        };
        Finding {
            is_guess: false,
            kind: "egress",
            what: format!(
                "{} was denied {}: {}",
                it.destination,
                times(it.count),
                it.reason
            ),
            fix: Some(fix),
        }
    }

    /// The changes that stop ordinary images. Nothing records whether the workload ran into one.
    fn changes(&self) -> Vec<Finding> {
        let changes = &self.story[0].changes;
        let find = |field: &str, part: &str| {
            changes
                .iter()
                .find(|it| it.field == field && it.change.contains(part))
                .map(|it| &it.change)
        };
        let set = |key: &str| format!("Set {}.", self.setting(key));
        let root = find("process.user.uid", "").map(|change| ("root",
            format!("root was taken away (uid {change}), so it can't write root's files, chown, or become another user"),
            format!("{} It is then root inside, and nobody on the host.", set("root_user = \"contain\""))));
        let read_only = find("root.readonly", "").map(|_| {
            (
                "read_only_root",
                "its root filesystem was made read-only".into(),
                format!(
                    "Add the folder that it writes to {}.",
                    self.setting("writable_paths")
                ),
            )
        });
        let set_id = find("linux.seccomp", "setuid").map(|change| {
            (
                "set_id",
                change.clone(),
                "Give that folder to an ordinary user and that user's own group.".into(),
            )
        });
        let volume = find("mounts", "has only the rights").map(|change| {
            (
                "volume",
                format!("{change}, so it can't chown there, or write as another user"),
                format!(
                    "Add the folder above that volume to {}.",
                    self.setting("owned_host_paths")
                ),
            )
        });
        let token = find("mounts", "serviceaccount removed").map(|_| {
            (
                "token",
                "its service-account token was removed".into(),
                set("service_account_token = \"keep\""),
            )
        });
        let asked = find("process.capabilities", "dropped")
            .into_iter()
            .flat_map(|it| it.split([' ', ',']));
        let asked = Vec::from_iter(asked.filter(|it| {
            it.strip_prefix("CAP_")
                .is_some_and(|name| !USUAL.contains(&name))
        }));
        let capabilities = (!asked.is_empty()).then(|| {
            (
                "capabilities",
                format!("it asked for {}, which the tier dropped", asked.join(", ")),
                format!(
                    "If it needs one, add that to {}.",
                    self.setting("keep_capabilities")
                ),
            )
        });
        let all = [root, volume, read_only, set_id, token, capabilities]
            .into_iter()
            .flatten();
        all.map(|(kind, what, fix)| Finding {
            kind,
            is_guess: true,
            what,
            fix: Some(fix),
        })
        .collect()
    }
}
