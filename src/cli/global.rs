//! The options that come before the command.

use std::env;
use std::path::{Path, PathBuf};

use base::error::{Context, Result};
use base::{fd, log};
use linux::host;
use policy::Handler;
use runtime::container::Runtime;
use runtime::store::Store;
pub use sandbox::flags::Selection;

const DEFAULT_ROOT: &str = "/run/stockade";

#[derive(clap::Args)]
pub struct Global {
    /// The folder for the containers' state [default: /run/stockade, or $XDG_RUNTIME_DIR/stockade]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// The policy [default: /etc/stockade/policy.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Write diagnostics to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The format of diagnostics
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: log::Format,
    /// Log more detail
    #[arg(long)]
    debug: bool,
    /// Have systemd make cgroups, with a cgroupsPath of the form slice:prefix:name
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value = "false", hide_default_value = true, hide_possible_values = true, value_name = "BOOL", action = clap::ArgAction::Set)]
    systemd_cgroup: bool,
    /// Whether to manage without the right to make cgroups
    #[arg(long, value_name = "WHEN", value_parser = ["auto", "true", "false"], default_value = "auto")]
    rootless: String,
    /// Accepted and ignored, as by runc
    #[arg(long, hide = true)]
    criu: Option<PathBuf>,
}

impl Global {
    pub(super) fn start_log(&self) -> Result<()> {
        log::init(self.log.as_deref(), self.log_format, self.debug)?;
        log::debug(concat!("stockade ", env!("CARGO_PKG_VERSION")));
        Ok(())
    }

    pub fn store(&self) -> Result<Store> {
        let own = || host::xdg_folder("XDG_RUNTIME_DIR", Some(".local/state"));
        let named = self.root.as_deref().map(state_folder).transpose()?;
        Store::new(&named.or_else(own).unwrap_or_else(|| DEFAULT_ROOT.into()))
    }

    /// For a command that has no options of its own for a tier.
    pub fn usual_runtime(&self) -> Result<Runtime> {
        self.runtime(&Selection::default())
    }

    /// `more` is what the command's own options ask for.
    pub fn runtime(&self, more: &Selection) -> Result<Runtime> {
        let called = env::args_os().next();
        let called = called.context("the binary was called with no name")?;
        let name = Path::new(&called).file_name().unwrap_or_default();
        let policy_file = self.policy.as_deref().map(std::path::absolute);
        let both = |field: fn(&Selection) -> &Vec<String>| {
            [&field(&self.selection)[..], field(more)].concat()
        };
        Ok(Runtime {
            store: self.store()?,
            handler: Handler {
                name: name.to_string_lossy().into(),
                tiers: both(|asked| &asked.tier),
                backends: both(|asked| &asked.backend),
                profiles: both(|asked| &asked.profile),
            },
            policy_file: policy_file.transpose().context("--policy")?.map(Into::into),
            systemd_cgroup: self.systemd_cgroup,
            rootless: self.rootless.parse().ok(),
        })
    }
}

/// Where `--root` really is, or will be.
fn state_folder(named: &Path) -> Result<PathBuf> {
    fd::real_path_to_be(named, fd::Links::Roots)
        .with_context(|| format!("find the state folder {}", named.display()))
}
