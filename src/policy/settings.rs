//! The node's policy, and what holds without a policy file.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{BackendKind, Rules, Tier};

pub const DEFAULT_PATH: &str = "/etc/stockade/policy.toml";

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The file that was read, or that would be if it existed. Refusals point to it.
    pub path: PathBuf,
    pub default_tier: Tier,
    pub minimum_tier: Tier,
    pub audit_log: AuditLog,
    pub standard: Rules,
    pub untrusted: Rules,
    /// `None` unless the file names one.
    pub untrusted_backend: Option<BackendKind>,
    pub runsc: RunscSettings,
    pub microvm: MicrovmSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AuditLog {
    /// Under `/var/log`, or under an ordinary user's XDG state folder.
    Default,
    File(PathBuf),
    Off,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunscSettings {
    /// Without one, the usual system folders are searched, and never the caller's `PATH`.
    pub path: Option<PathBuf>,
    pub platform: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MicrovmSettings {
    /// The folder with the guest's kernel and initramfs.
    pub image: PathBuf,
    pub accelerator: Accelerator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// Emulation, for tests. It is no security boundary.
    Tcg,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            path: DEFAULT_PATH.into(),
            default_tier: Tier::Standard,
            minimum_tier: Tier::Trusted,
            audit_log: AuditLog::Default,
            standard: Rules::standard(),
            untrusted: Rules::untrusted(),
            untrusted_backend: None,
            runsc: RunscSettings {
                path: None,
                platform: "systrap".into(),
            },
            microvm: MicrovmSettings {
                image: "/var/lib/stockade/guest".into(),
                accelerator: Accelerator::Kvm,
            },
        }
    }
}

impl Policy {
    pub fn rules(&self, tier: Tier) -> Option<&Rules> {
        match tier {
            Tier::Trusted => None,
            Tier::Standard => Some(&self.standard),
            Tier::Untrusted => Some(&self.untrusted),
        }
    }

    /// Each way in which this policy weakens `tier` on `backend`.
    pub fn relaxations(&self, tier: Tier, backend: BackendKind) -> Vec<String> {
        let mut found = self
            .rules(tier)
            .map(|rules| rules.relaxations(tier))
            .unwrap_or_default();
        if backend == BackendKind::Microvm && self.microvm.accelerator == Accelerator::Tcg {
            found.push("microvm.accelerator is \"tcg\": emulation is no security boundary".into());
        }
        found
    }
}
