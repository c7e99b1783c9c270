//! The options of `do`, `sandbox create`, `sandbox exec` and `pool fill`, and what each of those does with them.
//!
//! The command line and the API both parse into these types, so an option is checked and resolved in one place.
//! `callers` is always the caller's environment, from which `--env NAME` and `--secret` take their values.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::{Pid, getpid};

pub use crate::command::flags::{Exec, TimeLimit};
use crate::environment::Variables;
use crate::pool::{self, Pool};
use crate::{Base, Description, Invocation, Options, Port, Report, Volume};
use base::error::{Context, Error, Result, ensure};
use base::{fd, units};
use bundle::{ContainerPath, Spec};
use egress::{Rule, secret};
use files::image::{self, Pull};
use policy::Policy;
use runtime::container::Runtime;

/// What a claim can't change of a pool's member.
const FIXED: [&str; 6] = ["rootfs", "image", "user", "memory", "pids", "cpus"];

/// Adds a command's own selection to the global options.
pub type Globals<'a> = &'a (dyn Fn(&Selection) -> Result<Runtime> + Sync);

type Resolved = (Runtime, Policy, Options);

// Asks for a tier. Given more than once, before or after the command, the strictest holds.
// With a doc comment on a flattened struct, clap would replace the description of each command that has it.
#[derive(clap::Args, Default)]
pub struct Selection {
    /// The least tier to run in: trusted, standard or untrusted
    #[arg(long, value_name = "TIER")]
    pub tier: Vec<String>,
    /// Run in the untrusted tier on this backend: runsc or microvm
    #[arg(long, value_name = "BACKEND")]
    pub backend: Vec<String>,
    /// Run with this profile of the policy's
    #[arg(long, value_name = "NAME")]
    pub profile: Vec<String>,
}

#[derive(clap::Args)]
struct SandboxFlags {
    #[command(flatten)]
    selection: Selection,
    /// Use this image in place of the host's programs: a registry's, an engine's, a snapshot, or the path of an OCI layout or a `docker save` archive
    #[arg(long, value_name = "REF", conflicts_with = "rootfs")]
    image: Option<String>,
    /// When to pull the image from its registry
    #[arg(
        long,
        value_name = "WHEN",
        default_value = "missing",
        requires = "image"
    )]
    pull: Pull,
    /// Use this folder, which is not changed, in place of the host's programs
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Show a file or folder of the host. `nolock` says that no file lock matters there, so others may write it too
    #[arg(short, long, value_name = "SRC:DST[:ro|:nolock]")]
    volume: Vec<Volume>,
    /// Put this folder at /work, as the command's own. What it makes there belongs to the folder's owner
    #[arg(long, value_name = "DIR[:ro]", value_parser = Volume::workspace)]
    workspace: Option<Volume>,
    #[command(flatten)]
    variables: Variables,
    /// Let it reach this host, such as example.com, *.example.com, db:5432 or public. `none` seals it
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Let it use the caller's variable NAME in request headers to these hosts, over HTTPS, and never read it
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
    /// Run as a contained root, who owns the image's files and nothing of the host's
    #[arg(short, long, value_name = "root", value_parser = root)]
    user: Option<bool>,
    /// The working folder [default: the image's, or /work]
    #[arg(short, long, value_name = "DIR", value_parser = folder)]
    workdir: Option<ContainerPath>,
    /// The memory limit, such as 512m [default: the tier's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| units::memory(text, "that"))]
    memory: Option<u64>,
    /// The most processes and threads, one of them the sandbox's init [default: the tier's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=4 << 20))]
    pids: Option<u32>,
    /// The most CPU time, in CPUs, such as 1.5 [default: the tier's]
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
}

impl SandboxFlags {
    /// `name` is that of the sandbox or the pool.
    fn resolve(self, globals: Globals, name: &str, callers: &[OsString]) -> Result<Resolved> {
        let runtime = globals(&self.selection)?;
        let policy = runtime.policy_for(name, &Spec::default())?;
        let base = match (self.image, self.rootfs) {
            // A pool is refilled from another working folder.
            (Some(path), _) if image::is_path(&path) => {
                let path = std::path::absolute(&path)?;
                let text = path.to_str().context("--image: its path is not UTF-8")?;
                Base::Image(text.into())
            }
            (Some(name), _) => Base::Image(name),
            (_, Some(root)) => {
                let real = fd::real_path(&root, fd::Links::Systems);
                Base::Folder(real.with_context(|| format!("--rootfs {}", root.display()))?)
            }
            _ => Base::HostPrograms,
        };
        let secrets = secret::list(self.secret.iter().map(String::as_str));
        let secrets = secrets.context("--secret").map_err(Error::invalid)?;
        let allow = allowed(&self.allow).context("--allow");
        let options = Options {
            base,
            pull: self.pull,
            wants_root: self.user.is_some(),
            env: self.variables.gather(&secrets, callers)?,
            secrets,
            volumes: self.volume,
            workspace: self.workspace,
            workdir: self.workdir,
            memory: self.memory,
            pids: self.pids,
            cpus: self.cpus,
            allow: allow.map_err(Error::invalid)?,
            ..Options::default()
        };
        Ok((runtime, policy, options))
    }
}

#[derive(clap::Args)]
pub struct Do {
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    time: TimeLimit,
    /// Take a sandbox that is booted already from this pool
    #[arg(long, value_name = "POOL", conflicts_with_all = FIXED)]
    pub from_pool: Option<String>,
}

impl Do {
    pub fn invocation(&self, command: Vec<OsString>) -> Invocation {
        Invocation {
            is_alone: true,
            ..self.time.invocation(command)
        }
    }

    /// Runs the command with no supervisor. This process must have one thread, and no pool may be named.
    pub fn run_once(
        self,
        globals: Globals,
        id: &str,
        callers: &[OsString],
        invocation: Invocation,
    ) -> Result<Report> {
        let (runtime, policy, options) = &mut self.options.resolve(globals, id, callers)?;
        options.is_throwaway = true;
        options
            .wants_root
            .then(|| policy.contain_root(&runtime.handler))
            .transpose()?;
        let recipe = crate::Recipe {
            runtime,
            policy,
            options,
            id,
            adjust: None,
        };
        crate::run_once(recipe, invocation)
    }

    /// Makes or claims the sandbox, which ends with this process at the latest.
    pub fn make(self, globals: Globals, id: &str, callers: &[OsString]) -> Result<()> {
        let (runtime, policy, mut options) = self.options.resolve(globals, id, callers)?;
        options.is_throwaway = true;
        let mut description = Description::new(id);
        description.tie_to(getpid())?;
        match self.from_pool {
            Some(pool) => pool::claim(&runtime, &policy, &pool, &options, description),
            None => crate::create(&runtime, &policy, &options, description, None),
        }
    }
}

// What `pool fill` takes too.
#[derive(clap::Args)]
struct Lasting {
    /// The size of its root filesystem [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::disk)]
    disk: Option<u64>,
    /// Under gVisor, keep the changes to its root in the guest. That is faster, and those since the last save are lost if the guest dies
    #[arg(long)]
    fast_root: bool,
    /// Delete it once it has been idle for this long [default: after 30m it is stopped, and keeps its files]
    #[arg(long, value_name = "TIME|never", value_parser = idle_timeout)]
    idle_timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Create {
    /// [default: a new one]
    name: Option<String>,
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    lasting: Lasting,
    /// Make a port of it reachable on the host's loopback. Without HOST_PORT, at a free one
    #[arg(long, value_name = "[HOST_PORT:]PORT", value_parser = port)]
    publish: Vec<Port>,
    /// Take one that is booted already from this pool
    #[arg(long, value_name = "POOL", conflicts_with_all = FIXED, conflicts_with_all = ["disk", "fast_root"])]
    from_pool: Option<String>,
    /// Remove it when the process that runs this command ends
    #[arg(long)]
    die_with_parent: bool,
}

impl Create {
    /// Returns the new sandbox's name. `parent` is the process that `--die-with-parent` means.
    pub fn run(self, globals: Globals, callers: &[OsString], parent: Pid) -> Result<String> {
        let name = self.name.map_or_else(|| crate::new_name("sandbox-"), Ok)?;
        let (runtime, policy, mut options) = self.options.resolve(globals, &name, callers)?;
        (options.disk, options.fast_root) = (self.lasting.disk, self.lasting.fast_root);
        let mut description = Description {
            ports: self.publish,
            idle_timeout: self.lasting.idle_timeout,
            ..Description::new(&name)
        };
        if self.die_with_parent {
            description.tie_to(parent)?;
        }
        match self.from_pool {
            Some(pool) => pool::claim(&runtime, &policy, &pool, &options, description)?,
            None => crate::create(&runtime, &policy, &options, description, None)?,
        }
        Ok(name)
    }
}

#[derive(clap::Args)]
pub struct Fill {
    pool: String,
    /// How many members it keeps ready
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1000))]
    size: u32,
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    lasting: Lasting,
}

impl Fill {
    pub fn run(self, globals: Globals, callers: &[OsString]) -> Result<()> {
        let (runtime, policy, mut options) = self.options.resolve(globals, &self.pool, callers)?;
        (options.disk, options.fast_root) = (self.lasting.disk, self.lasting.fast_root);
        // Only this fill pulls anew. Its members and their replacements take what is there.
        if options.pull == Pull::Always {
            options.obtain_image(&policy, &self.pool)?;
            options.pull = Pull::Missing;
        }
        let pool = Pool {
            name: self.pool,
            size: self.size,
            handler: runtime.handler.clone(),
            options,
            idle_timeout: self.lasting.idle_timeout,
        };
        pool.fill(&runtime, &policy)
    }
}

fn root(text: &str) -> Result<bool> {
    ensure!(
        matches!(text, "root" | "0"),
        "only root can be asked for. `sandbox exec --user` then takes any user"
    );
    Ok(true)
}

fn idle_timeout(text: &str) -> Result<Duration> {
    if text == "never" {
        Ok(crate::NEVER)
    } else {
        units::duration(text)
    }
}

pub fn port(text: &str) -> Result<Port> {
    let number = |text: &str| {
        let number = text.parse().ok().filter(|&it| it > 0);
        number.with_context(|| format!("{text:?} is not a port from 1 to 65535"))
    };
    let (host, sandbox) = match text.split_once(':') {
        Some((host, sandbox)) => (number(host)?, number(sandbox)?),
        None => (0, number(text)?),
    };
    Ok(Port { host, sandbox })
}

fn folder(text: &str) -> Result<ContainerPath> {
    ensure!(text.starts_with('/'), "it is not an absolute path");
    Ok(ContainerPath::new(text))
}

fn allowed(texts: &[String]) -> Result<Option<Vec<Rule>>> {
    match texts {
        [] => Ok(None),
        [only] if only == "none" => Ok(Some(Vec::new())),
        _ => egress::list(texts.iter().flat_map(|it| it.split(','))).map(Some),
    }
}
