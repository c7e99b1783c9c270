//! The decisions that only a sandbox needs: its disk, who its commands are, and what a claim may ask of a pool.

use super::{BackendKind, Choice, Confined, Handler, Policy, Reach, Rules};
use ::egress::{Egress, Rule};
use base::error::{Result, ensure};
use base::units::show_size;
use bundle::{Process, User};

const USUAL_DISK: u64 = 10 << 30;

/// What the policy will make of a sandbox, for making up its bundle. Where the choice of tier fails, this is that of
/// `trusted`: the error comes up again in the decision itself, which records it.
#[derive(Default)]
pub struct Forecast {
    pub rules: Option<Rules>,
    pub is_guest: bool,
    pub is_gvisor: bool,
    /// Whether the policy has gVisor keep every sandbox's files.
    pub holds_root: bool,
    /// Whether the caller is not root.
    is_rootless: bool,
}

/// What a sandbox's own root is stored on, and its size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Disk(u64),
    Memory(u64),
}

impl Forecast {
    pub fn of(handler: &Handler, policy: &Policy, is_rootless: bool) -> Self {
        let choice = handler.choose(policy).ok();
        let backend = choice.as_ref().map(|it| it.backend);
        Self {
            rules: choice.as_ref().and_then(|it| policy.foresee(it)),
            is_guest: backend.is_some_and(BackendKind::is_guest),
            is_gvisor: backend == Some(BackendKind::Runsc),
            holds_root: policy.runsc.holds_root,
            is_rootless,
        }
    }

    pub fn is_contained(&self) -> bool {
        self.rules.as_ref().is_some_and(Rules::contains_root)
    }

    pub fn has_read_only_root(&self) -> bool {
        self.rules.as_ref().is_some_and(|it| it.read_only_root)
    }

    /// An ordinary user's gVisor has no id to store a file under but its root's.
    pub fn has_only_root(&self) -> bool {
        self.is_rootless && (self.is_guest || self.is_contained())
    }

    /// The uid and gid that take root's place.
    pub fn user(&self) -> (u32, u32) {
        let keeps_root = self.is_contained() || self.has_only_root();
        let remapping = self.rules.as_ref().filter(|_| !keeps_root);
        remapping.map_or((0, 0), |it| it.user)
    }

    fn disk_max(&self) -> u64 {
        self.rules
            .as_ref()
            .and_then(|it| it.disk_max)
            .unwrap_or(u64::MAX)
    }

    /// The size of a disk for which none is asked.
    pub fn usual_disk(&self) -> u64 {
        USUAL_DISK.min(self.disk_max())
    }

    /// `asked` is `--disk`.
    pub fn disk(&self, asked: Option<u64>) -> u64 {
        asked.map_or(self.usual_disk(), |it| it.min(self.disk_max()))
    }

    /// `asked` is `--disk`, and `memory` is `--memory`. Also returns a warning if the size was lowered.
    pub fn storage(
        &self,
        may_have_disk: bool,
        asked: Option<u64>,
        memory: Option<u64>,
    ) -> (Storage, Vec<String>) {
        let rules = self.rules.as_ref();
        let most = self.disk_max();
        let size = self.disk(asked);
        let warnings = Vec::from_iter(asked.filter(|&it| it > most).map(|asked| {
            let [asked, most] = [asked, most].map(show_size);
            format!("the disk is lowered from {asked} to {most}, the policy's disk_max")
        }));
        if may_have_disk {
            return (Storage::Disk(size), warnings);
        }
        // Files in memory count against the limit, and a full root must leave room to run in.
        let limit = memory.or(rules.map(|it| it.memory_default));
        let limits = limit.into_iter().chain(rules.and_then(|it| it.memory_max));
        let room = limits.fold(size, |room, limit| room.min(limit / 2));
        (Storage::Memory(room), warnings)
    }
}

impl Policy {
    /// What a sandbox asks to reach with these `--allow` rules. With none it has only loopback, unless a profile was named.
    pub fn reach(&self, handler: &Handler, allow: Option<&[Rule]>) -> Reach {
        let name = handler.profile(self).ok().flatten();
        let profile = name.and_then(|name| self.profiles.get(&name));
        match allow {
            Some(rules @ [_, ..]) => Reach::Only(rules.into()),
            None if profile.is_some_and(|it| it.offers_list) => Reach::Profile,
            _ => Reach::Loopback,
        }
    }

    /// Refuses to give a pool options that are weaker than those that it has.
    pub fn admit_refill(&self, pool: &str, old: &Handler, new: &Handler) -> Result<()> {
        let (Ok(old), new) = (old.choose(self), new.choose(self)?) else {
            return Ok(());
        };
        let Choice { tier, backend, .. } = old;
        ensure!(
            new.tier >= tier && new.backend >= backend,
            "the pool {pool} is {tier} on {backend}, and these options would replace its own with weaker ones. Repeat them, or drain it first"
        );
        Ok(())
    }

    /// Refuses a claim that a new sandbox with the same options would be held to more strictly than a pool's member
    /// is. Each side has its handler and its `--allow`. Returns whether the claim narrows the member's list.
    pub fn admit_claim(
        &self,
        pool: &str,
        (own, own_rules): (&Handler, Option<&[Rule]>),
        (claimer, rules): (&Handler, Option<&[Rule]>),
    ) -> Result<bool> {
        let (member, asked) = (own.choose(self)?, claimer.choose(self)?);
        let fix = "Claim with the pool's own options, or fill a pool with these.";
        let other_profile = asked
            .profile
            .filter(|it| Some(it) != member.profile.as_ref());
        if asked.tier > member.tier || asked.backend > member.backend || other_profile.is_some() {
            let stricter = format!("{} on {}", asked.tier, asked.backend);
            let stricter = other_profile.map_or(stricter, |name| format!("the profile {name}"));
            let has = format!("on {} is what the pool {pool} has", member.backend);
            let why = format!("{has}, and a new sandbox would get {stricter}");
            return member.tier.refuse(why, fix);
        }
        let Some(narrower) = rules.filter(|&it| Some(it) != own_rules) else {
            return Ok(false);
        };
        let table = self.foresee(&member);
        let mut list = table.map_or(Egress::default(), |it| it.all_egress());
        match self.reach(own, own_rules) {
            Reach::Only(rules) => list.lists.push(rules),
            Reach::Profile if !list.lists.is_empty() => {}
            _ => list.lists = vec![Vec::new()],
        }
        if let Some(rule) = narrower.iter().find(|it| !list.grants(it)) {
            let why = format!("reaches {list} in the pool {pool}, and --allow asks for {rule}");
            return member.tier.refuse(why, fix);
        }
        Ok(list.lists.iter().all(|it| !it.is_empty()))
    }
}

impl Confined {
    /// A command that the sandbox's own init is to start as `user`. That init can become another user only if it
    /// is a contained root.
    pub fn command_of(&self, user: User) -> Result<Self> {
        let first = self.spec().process.clone().unwrap_or_default();
        let (uid, gid) = (first.user.uid, first.user.gid);
        let mut effective = first.capabilities.iter().flat_map(|it| &it.effective);
        let may_switch = uid == 0 && effective.any(|it| it == "CAP_SETUID");
        let asked_uid = user.uid;
        let confined = self.exec(Process { user, ..first })?;
        let given_gid = confined.spec().process.as_ref().map(|it| it.user.gid);
        if may_switch || (asked_uid, given_gid) == (uid, Some(gid)) {
            return Ok(confined);
        }
        let why = format!("runs this sandbox as {uid}:{gid}, who can't become another user");
        let fix = "Leave out --user, or make the sandbox with --user root.";
        self.decision.choice.tier.refuse(why, fix)
    }
}
