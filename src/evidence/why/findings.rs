//! What in a container's story bears on its failure, most likely first, and what would fix each.

use std::path::Path;

use serde::Serialize;

use super::history::{Event, Layers, Line};
use super::reasons::{self, Changed, Denied};
use super::times;
use base::units::show_size;
use egress::tally::{Denial, Misplaced, SecretUse};
use runtime::store::Container;

/// `--suggest` lists the denials beyond this many.
const MOST_DENIALS: usize = 10;

/// The capabilities that engines grant unasked.
const USUAL: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW \
    SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";

#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    /// It may be the cause, and nothing shows that it is.
    pub is_guess: bool,
    pub what: String,
    pub fix: Option<String>,
}

impl Finding {
    fn new(kind: &'static str, what: impl Into<String>, fix: impl Into<Option<String>>) -> Self {
        Self {
            kind,
            is_guess: false,
            what: what.into(),
            fix: fix.into(),
        }
    }
}

/// All that is known about one container.
pub struct Case<'a> {
    pub story: &'a [Line],
    /// `None` once the container is gone.
    pub live: Option<&'a Container>,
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
    let sent = format!("the placeholder of {} went to {}", it.name, it.host);
    let what = format!("{sent} {} {place}, and was not replaced", times(it.count));
    Some(Finding::new("secret", what, fix.to_owned()))
}

impl Case<'_> {
    pub fn findings(&self, has_succeeded: bool) -> Vec<Finding> {
        let mut found = Vec::from_iter(self.story.iter().filter_map(|line| self.event(line)));
        let oom_kill = self.oom_kill();
        let is_reclaim = |line: &Line| {
            matches!(line.event, Event::Reclaim | Event::Stop) && line.reason.is_some()
        };
        let was_killed = oom_kill.is_some() || self.story.iter().any(is_reclaim);
        found.extend(oom_kill.into_iter().chain(self.process_cap()));
        let denied = self.denied.iter().take(MOST_DENIALS);
        found.extend(denied.map(|it| self.denial(it)));
        if let more @ 1.. = self.denied.len().saturating_sub(MOST_DENIALS) {
            let what = format!("{more} more were denied. --suggest lists them");
            found.push(Finding::new("egress", what, None));
        }
        let secrets = self.secret_uses.iter().filter_map(misplaced);
        found.extend(secrets.take(MOST_DENIALS));
        if !has_succeeded && !was_killed {
            found.extend(self.guesses());
        }
        let warnings = self.story[0].warnings.iter();
        found.extend(warnings.map(|it| Finding::new("warning", it, None)));
        found
    }

    /// Says where in the policy `key` is set for this container.
    fn setting(&self, key: &str) -> String {
        let first = &self.story[0];
        let tiers = first.raised_from.into_iter().chain(first.tier);
        let tables = policy::tables_named(tiers, first.profile.as_deref());
        format!("{key} under {tables} in {}", self.policy.display())
    }

    fn raise(&self, key: &str) -> String {
        format!("Raise {}.", self.setting(key))
    }

    /// The text of the first change of this kind that the policy made to the bundle.
    fn change(&self, kind: Changed) -> Option<&str> {
        let mut changes = self.story[0].changes.iter();
        Some(&changes.find(|it| reasons::change(it) == Some(kind))?.change)
    }

    fn event(&self, line: &Line) -> Option<Finding> {
        let reason = line.reason.as_deref()?;
        Some(match line.event {
            Event::Refusal => {
                let (problem, fix) = reasons::refusal(reason);
                Finding::new("refusal", problem, fix.map(Into::into))
            }
            Event::Failure => Finding::new("program", reason, None),
            Event::Reclaim => match reasons::expired_option(reason) {
                Some(name) => Finding::new("timeout", reason, format!("Give it a longer {name}.")),
                None => Finding::new("lifetime", reason, self.raise("max_lifetime")),
            },
            Event::Stop => {
                let fix =
                    "Run its commands again. `stockade sandbox exec` starts it if it is stopped.";
                Finding::new("stopped", reason, fix.to_owned())
            }
            Event::Egress => {
                let fix = "Start the container, or its pod, anew.";
                Finding::new("gateway", reason, fix.to_owned())
            }
            _ => return None,
        })
    }

    /// The limit that was in force last, as " of 8". It is empty if there was none.
    fn of_limit(&self, show: impl Fn(&Layers) -> Option<String>) -> String {
        let layers = self.story.iter().rev().find_map(|it| it.layers.as_ref());
        let limit = layers.and_then(show);
        limit.map(|it| format!(" of {it}")).unwrap_or_default()
    }

    fn oom_kill(&self) -> Option<Finding> {
        let is_logged = self.story.iter().any(|it| it.oom_killed == Some(true));
        let is_counted = self.live.is_some_and(|it| it.record.cgroup.oom_kills() > 0);
        let limit = self.of_limit(|layers| layers.memory.map(show_size));
        let what = format!("a process was killed at the memory limit{limit}");
        let fix = if self.change(Changed::MemoryDefaulted).is_some() {
            let setting = self.setting("memory_default");
            format!("Give it a limit of its own, as with --memory, or raise {setting}.")
        } else if self.change(Changed::MemoryLowered).is_some() {
            self.raise("memory_max")
        } else {
            "Raise its limit: --memory, or a pod's resources.limits.memory.".into()
        };
        (is_logged || is_counted).then(|| Finding::new("memory", what, fix))
    }

    fn process_cap(&self) -> Option<Finding> {
        let is_logged = self.story.iter().any(|it| it.hit_process_cap);
        let cgroup = self.live.map(|it| &it.record.cgroup);
        let is_counted = cgroup.is_some_and(|it| it.has_hit_process_cap());
        let limit = self.of_limit(|layers| Some(layers.pids?.to_string()));
        let what = format!("a process or a thread could not start, at the cap{limit}");
        let fix = match self.change(Changed::ProcessCap) {
            Some(_) => self.raise("pids_max"),
            None => "Raise its limit: --pids, or Docker's --pids-limit.".into(),
        };
        (is_logged || is_counted).then(|| Finding::new("processes", what, fix))
    }

    fn denial(&self, it: &Denial) -> Finding {
        let fix = match reasons::denial(&it.reason) {
            Denied::UnknownAuthority => format!(
                "If a private authority signs for it, set ca_file under [gateway] in {}.",
                self.policy.display()
            ),
            Denied::CertificateRejected => "Have it trust the file that SSL_CERT_FILE names. \
                One that pins certificates can't be used with a secret's host."
                .into(),
            Denied::UnsearchableEncoding => {
                "Have the client ask for no compression, or for gzip of the whole body.".into()
            }
            Denied::TooManyConnections => "Have it keep fewer connections open.".into(),
            Denied::UnfitForSecret => "A secret's host takes only well-formed HTTPS requests \
                for its own name. If it serves something else on this port, give the secret \
                a port, as in NAME@HOST:443."
                .into(),
            Denied::ByKey(key) => format!("If it should reach that, change {}.", self.setting(key)),
            Denied::NotListed => format!(
                "If it should reach that, add it to {}, and to any --allow or annotation. \
                 A name that leads to a private address needs private_ranges too.",
                self.setting("egress")
            ),
        };
        let (destination, times) = (&it.destination, times(it.count));
        let what = format!("{destination} was denied {times}: {}", it.reason);
        Finding::new("egress", what, fix)
    }

    /// The changes that stop ordinary images. Nothing records whether the workload ran into one.
    fn guesses(&self) -> Vec<Finding> {
        let mut found = Vec::new();
        let mut guess = |kind, what: &str, fix: String| found.push(Finding::new(kind, what, fix));
        if let Some(change) = self.change(Changed::User) {
            let lost = "write root's files, chown, or become another user";
            let what = format!("root was taken away (uid {change}), so it can't {lost}");
            let setting = self.setting("root_user = \"contain\"");
            let fix = format!("Set {setting}. It is then root inside, and nobody on the host.");
            guess("root", &what, fix);
        }
        if let Some(change) = self.change(Changed::VolumeNotOwned) {
            let what = format!("{change}, so it can't chown there, or write as another user");
            let setting = self.setting("owned_host_paths");
            let fix = format!("Add the folder above that volume to {setting}.");
            guess("volume", &what, fix);
        }
        if self.change(Changed::ReadOnlyRoot).is_some() {
            let what = "its root filesystem was made read-only";
            let setting = self.setting("writable_paths");
            let fix = format!("Add the folder that it writes to {setting}.");
            guess("read_only_root", what, fix);
        }
        if let Some(change) = self.change(Changed::SetIdDenied) {
            let fix = "Give that folder to an ordinary user and that user's own group.";
            guess("set_id", change, fix.into());
        }
        if self.change(Changed::TokenRemoved).is_some() {
            let fix = format!("Set {}.", self.setting("service_account_token = \"keep\""));
            guess("token", "its service-account token was removed", fix);
        }
        let dropped = self.change(Changed::CapabilitiesDropped).unwrap_or("");
        let is_unusual = |name: &str| USUAL.split(' ').all(|usual| usual != name);
        let mut asked = Vec::from_iter(dropped.split([' ', ',']));
        asked.retain(|word| word.strip_prefix("CAP_").is_some_and(is_unusual));
        if !asked.is_empty() {
            let what = format!("it asked for {}, which the tier dropped", asked.join(", "));
            let setting = self.setting("keep_capabilities");
            let fix = format!("If it needs one, add that to {setting}.");
            guess("capabilities", &what, fix);
        }
        found.iter_mut().for_each(|it| it.is_guess = true);
        found
    }
}
