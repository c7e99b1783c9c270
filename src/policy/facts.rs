//! What the policy needs to know about the host. Gathering it is the caller's job.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::{BackendKind, Tier};
use bundle::{Binding, ContainerPath, Mount, NamespaceKind, Spec};
use egress::Rule;
use egress::secret::{Grant, Seed};
use seccomp::Profile;

/// A Stockade container that already exists.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: String,
    pub tier: Tier,
    pub backend: BackendKind,
    /// The container that owns the guest it runs in, if that is another one.
    pub guest_owner: Option<String>,
    /// The keys of the sysctls that it sets.
    pub sysctls: Vec<String>,
    /// The first of its leased ids.
    pub lease: Option<u32>,
    pub forbids_set_id: bool,
}

/// Whose namespace a path leads to, going by its inode.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    Host,
    Container(Peer),
    /// CRI-O has made it for the container's pod, and no process is in it.
    Vacant,
    /// The bundle says that CRI-O made it for the pod, but this process, which is not the pod's, is in it.
    Stranger(i32),
    Other,
}

/// What a bundle attaches itself to.
#[derive(Clone, Debug, Default)]
pub struct Joins {
    pub namespaces: BTreeMap<NamespaceKind, Owner>,
    /// The first container of the pod that the annotations name. They can be forged, so this only ever tightens.
    pub named_pod: Option<Peer>,
}

impl Joins {
    /// Whether sharing a namespace of this kind with a native container puts the two in one pod. Borrowing only its
    /// network or its host name does not.
    pub fn makes_a_pod(kind: NamespaceKind) -> bool {
        use NamespaceKind::{Ipc, Mount, Pid};
        matches!(kind, Pid | Ipc | Mount)
    }

    /// Takes note of the first container of the pod that the annotations name. Under CRI-O a pod's author can name
    /// another pod, and would get its backend, so there it counts only if one of the joined namespaces is its own.
    pub fn name_pod(&mut self, pod: Option<Peer>, spec: &Spec) {
        let is_joined = |pod: &Peer| self.containers().any(|(_, owner)| owner == pod);
        self.named_pod = pod.filter(|pod| spec.pinned_pod().is_none() || is_joined(pod));
    }

    /// The container that owns the joined namespace of this kind.
    pub fn container(&self, kind: NamespaceKind) -> Option<&Peer> {
        match self.namespaces.get(&kind)? {
            Owner::Container(peer) => Some(peer),
            _ => None,
        }
    }

    /// The owner of each joined namespace that is a container's.
    pub fn containers(&self) -> impl Iterator<Item = (NamespaceKind, &Peer)> {
        let kinds = self.namespaces.keys();
        kinds.filter_map(|&kind| Some((kind, self.container(kind)?)))
    }

    /// The containers with which the bundle really shares a pod or a guest.
    pub(super) fn peers(&self) -> impl Iterator<Item = &Peer> {
        let is_peer =
            |&(kind, peer): &(_, &Peer)| peer.backend.is_guest() || Self::makes_a_pod(kind);
        self.containers().filter(is_peer).map(|(_, peer)| peer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceId {
    Character(u32, u32),
    Block(u32, u32),
}

/// What a path on the host leads to.
#[derive(Clone, Debug, Default)]
pub struct HostFile {
    /// With every symbolic link followed.
    pub real: PathBuf,
    /// Guarded paths that are the same file, or on the same kernel filesystem.
    pub aliases: Vec<PathBuf>,
    pub device: Option<DeviceId>,
    pub is_socket: bool,
    pub owner: (u32, u32),
    /// It is a folder with a socket of an engine's name directly inside.
    pub holds_engine_socket: bool,
    /// Of a writable bind: each path that leads to it through the host's mounts.
    pub other_names: Vec<PathBuf>,
    /// Why a link on its way may be a workload's.
    pub planted_link: Option<String>,
}

/// Something that Stockade trusts or that the host runs, whether it exists yet or not.
#[derive(Clone, Debug, Default)]
pub struct Protected {
    /// Completes the sentence "it could replace ...".
    pub what: String,
    pub real: PathBuf,
    /// The real path of each link on its way.
    pub links: Vec<PathBuf>,
    /// Only a workload that acts as its owner could change it.
    pub needs_owner: bool,
}

/// A living container that writes one of the same volumes, and with which file locks would not be shared.
#[derive(Clone, Debug)]
pub struct Rival {
    /// The volume, as the new container's bundle has it.
    pub path: PathBuf,
    /// What to call that container, without telling the new one's user more than they may know.
    pub name: String,
    /// Both containers have declared that no lock matters on that volume.
    pub both_say_nolock: bool,
    /// Its own `lockless_volumes` is `"refuse"`.
    pub forbids_sharing: bool,
    pub is_in_same_guest: bool,
}

/// Where a bind's source really comes from, whatever was mounted on the way.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// Each path of the host's that leads to it, and the mount point through which it does.
    pub names: Vec<(PathBuf, PathBuf)>,
    /// Every mount point of its filesystem.
    pub filesystem: Vec<PathBuf>,
    /// That filesystem shows the files of others, as an overlay does.
    pub is_stacked: bool,
}

/// The network that a container's caller asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reach {
    /// Whatever its engine sets up.
    #[default]
    Engine,
    Loopback,
    /// Its profile's list, if that has one.
    Profile,
    Only(Vec<Rule>),
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub joins: Joins,
    /// The root, the bind sources, and the guarded and allowed paths, as far as they exist.
    pub files: BTreeMap<PathBuf, HostFile>,
    /// Stockade's state, policy and audit log.
    pub own_files: Vec<PathBuf>,
    /// Empty unless it has a bind to write.
    pub protected: Vec<Protected>,
    /// The host's paths that its caller named. In every tier they must be reached through no link.
    pub named_paths: Vec<PathBuf>,
    pub bundle: PathBuf,
    pub no_pivot: bool,
    /// 0 if the kernel has no Landlock.
    pub landlock_abi: u32,
    /// The CPU quota of the parent cgroup.
    pub parent_cpus: Option<f64>,
    /// What the keys `seccomp_profile` name.
    pub operators_profiles: BTreeMap<PathBuf, Profile>,
    /// Its state folder, where `create` writes the files that cover the image's.
    pub folder: PathBuf,
    pub reach: Reach,
    /// The node's own addresses, if the tier closes them.
    pub node_addresses: Vec<IpNet>,
    /// The operator's resolvers that listen on port 53.
    pub resolvers: Vec<IpAddr>,
    /// The resolvers that its engine gave it.
    pub own_resolvers: Vec<IpAddr>,
    /// The secrets that its caller asks for.
    pub secrets: Vec<Grant>,
    /// The seed of the placeholders. Present if anybody asks for a secret.
    pub seed: Option<Seed>,
    /// The limits of the container that owns the guest that it joins.
    pub guest_limits: Option<Binding>,
    pub rivals: Vec<Rival>,
    /// Whether the process needs a passwd entry even though it is not root.
    pub names_user: bool,
    /// The origin of each bind's source, where that can matter. For a source in `owned_host_paths`, `files` then
    /// also has the folders above it.
    pub origins: BTreeMap<PathBuf, Origin>,
    /// Docker's data folder, if it is not the usual one.
    pub docker_data: Option<PathBuf>,
    /// Its caller waits to hear from it through `NOTIFY_SOCKET`.
    pub notifies: bool,
    /// The uid in the annotations of its pod.
    pub pod: Option<String>,
    /// Its id, and those of the containers that it joins.
    pub own_ids: Vec<String>,
    /// Where the workspace is mounted.
    pub workspace: Option<ContainerPath>,
    /// The caller is an ordinary user, who has no ids to lease and can't map a mount's.
    pub is_rootless: bool,
    /// Who commands run as, if that is not the first process's user.
    pub actor: Option<(u32, u32)>,
    /// What a sandbox's root is on.
    pub disk: Option<String>,
    /// The folder that shows through that root.
    pub beneath: Option<PathBuf>,
    /// The rootless caller is the root of a node that is itself in a user namespace.
    pub is_nested_root: bool,
}

impl Facts {
    /// Where `path` really leads, or itself if it does not exist.
    pub(super) fn real<'a>(&'a self, path: &'a Path) -> &'a Path {
        self.files.get(path).map_or(path, |file| &file.real)
    }

    /// Whether `real` is, or lies beneath, the place to which one of `folders` leads.
    pub(super) fn is_within(&self, real: &Path, folders: &[PathBuf]) -> bool {
        folders.iter().any(|it| real.starts_with(self.real(it)))
    }

    pub(super) fn is_workspace(&self, mount: &Mount) -> bool {
        self.workspace.as_ref() == Some(&mount.destination)
    }
}
