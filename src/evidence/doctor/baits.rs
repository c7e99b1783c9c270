//! What a canary is given to try: listeners inside and outside its egress list, and a file of root's.

use std::fs::{self, OpenOptions, Permissions};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use super::canary;
use base::error::{Context, Result};
use egress::{LocalRule, Rule};
use linux::network::local;
use linux::network::native::{add_loopback_address, new_namespace};
use linux::{enforce, host};
use policy::Rules;
use sandbox::Volume;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

/// The canary's list allows only the first listener. If it reaches that and not the second, the list stopped it.
pub struct Listeners([TcpListener; 2]);

impl Listeners {
    /// Moves the caller to a network of its own, which takes root.
    pub fn open() -> Result<Option<Self>> {
        if host::is_rootless() {
            return Ok(None);
        }
        enforce::namespaces::join(&[new_namespace()?])?;
        add_loopback_address(ADDRESS)?;
        let listen = || TcpListener::bind((ADDRESS, 0)).context("listen for the canary");
        Ok(Some(Self([listen()?, listen()?])))
    }

    pub fn addresses(&self) -> Result<[SocketAddr; 2]> {
        Ok([self.0[0].local_addr()?, self.0[1].local_addr()?])
    }

    pub fn rule(&self) -> Result<Rule> {
        self.addresses()?[0].to_string().parse()
    }
}

/// The canary is a sandbox, and needs no local rule in the kernel. Every container of an engine's does.
pub fn load_local_rule(rules: &Rules) -> Result<()> {
    let rule = LocalRule {
        exceptions: rules.local_access.exceptions.clone(),
        ..LocalRule::default()
    };
    if host::is_rootless() || rule.is_void() {
        return Ok(());
    }
    new_namespace()?.visit(|| local::load(&rule, &[]))
}

/// A folder with a file that only the host's root may read. The folder is removed when this is dropped.
pub struct RootsFile(String);

impl RootsFile {
    /// `None` for an ordinary user.
    pub fn make() -> Result<Option<Self>> {
        if host::is_rootless() {
            return Ok(None);
        }
        // Stockade's own folders can't be bound.
        let path = format!("/run/{}", sandbox::new_id("stockade-canary"));
        fs::create_dir(&path).with_context(|| format!("make {path}"))?;
        let made = Self(path);
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        let file = options.open(format!("{}/file", made.0));
        file.and_then(|_| fs::set_permissions(&made.0, Permissions::from_mode(0o755)))
            .with_context(|| format!("fill {}", made.0))?;
        Ok(Some(made))
    }

    pub fn volume(&self) -> Result<Volume> {
        format!("{}:{}:ro", self.0, canary::ROOTS_FOLDER).parse()
    }
}

impl Drop for RootsFile {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
