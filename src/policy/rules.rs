//! The definition of the confined tiers. `trusted` has no rules: it runs the bundle as it is.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Tier;
use crate::bundle::ContainerPath;
use crate::units::show_size;

/// One `[tiers.NAME]` table of the policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub pids_max: u32,
    pub memory_default: u64,
    pub memory_max: Option<u64>,
    pub cpu_default: Option<f64>,
    pub max_lifetime: Option<Duration>,
    pub root_user: RootUser,
    /// The uid and gid that replace 0.
    pub user: (u32, u32),
    pub keep_capabilities: Vec<String>,
    pub read_only_root: bool,
    pub writable_paths: Vec<ContainerPath>,
    pub allowed_devices: Vec<PathBuf>,
    pub allowed_host_paths: Vec<PathBuf>,
    pub service_account_token: Token,
    pub landlock: LandlockRule,
    /// Replaces the tier's built-in profile.
    pub seccomp_profile: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RootUser {
    Remap,
    Refuse,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Token {
    Remove,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LandlockRule {
    Required,
    IfAvailable,
    Off,
}

impl Rules {
    pub fn standard() -> Self {
        Self {
            pids_max: 512,
            memory_default: 2 << 30,
            memory_max: None,
            cpu_default: None,
            max_lifetime: None,
            root_user: RootUser::Remap,
            user: (65532, 65532),
            keep_capabilities: Vec::new(),
            read_only_root: false,
            writable_paths: ["/tmp", "/var/tmp", "/run"].map(ContainerPath::new).into(),
            allowed_devices: Vec::new(),
            allowed_host_paths: Vec::new(),
            service_account_token: Token::Remove,
            landlock: LandlockRule::Required,
            seccomp_profile: None,
        }
    }

    pub fn untrusted() -> Self {
        Self {
            pids_max: 256,
            memory_default: 1 << 30,
            cpu_default: Some(2.0),
            ..Self::standard()
        }
    }

    /// Each way in which these rules allow more than the built-in definition of `tier`.
    pub fn relaxations(&self, tier: Tier) -> Vec<String> {
        let base = if tier == Tier::Untrusted {
            Self::untrusted()
        } else {
            Self::standard()
        };
        let mut found = Vec::new();
        let mut note = |key: &str, how: String| found.push(format!("tiers.{tier}.{key} {how}"));
        if self.pids_max > base.pids_max {
            note(
                "pids_max",
                format!("is raised from {} to {}", base.pids_max, self.pids_max),
            );
        }
        if self.memory_default > base.memory_default {
            let (from, to) = (
                show_size(base.memory_default),
                show_size(self.memory_default),
            );
            note("memory_default", format!("is raised from {from} to {to}"));
        }
        if let (Some(from), Some(to)) = (base.cpu_default, self.cpu_default)
            && to > from
        {
            note("cpu_default", format!("is raised from {from} to {to}"));
        }
        if self.root_user == RootUser::Keep {
            note(
                "root_user",
                "is \"keep\": the workload may run as root".into(),
            );
        }
        for capability in &self.keep_capabilities {
            note("keep_capabilities", format!("keeps {capability}"));
        }
        for device in &self.allowed_devices {
            note("allowed_devices", format!("allows {}", device.display()));
        }
        for path in &self.allowed_host_paths {
            note("allowed_host_paths", format!("allows {}", path.display()));
        }
        if self.service_account_token == Token::Keep {
            note(
                "service_account_token",
                "is \"keep\": the token stays mounted".into(),
            );
        }
        match self.landlock {
            LandlockRule::Required => {}
            LandlockRule::IfAvailable => note("landlock", "is \"if-available\"".into()),
            LandlockRule::Off => note("landlock", "is \"off\"".into()),
        }
        if let Some(path) = &self.seccomp_profile {
            note(
                "seccomp_profile",
                format!("replaces the built-in profile with {}", path.display()),
            );
        }
        found
    }
}
