//! User, groups and capabilities.

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use base::error::{Context, Result};

/// The five sets, as bit masks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub capabilities: Capabilities,
    /// Without no_new_privs, installing a seccomp filter takes CAP_SYS_ADMIN, so it is kept until
    /// `execve`. That computes the new sets from the bounding, inheritable and ambient ones alone.
    pub admin_until_exec: bool,
}

/// The names of the capabilities in a mask.
pub fn capability_names(mask: u64) -> Vec<String> {
    let mut known = Vec::from_iter(caps::all());
    known.retain(|cap| mask & cap.bitmask() != 0);
    known.sort_by_key(caps::Capability::index);
    known.iter().map(ToString::to_string).collect()
}

fn single_bits(mask: u64) -> impl Iterator<Item = CapabilitySet> {
    let bits = (0..64).map(|index| CapabilitySet::from_bits_retain(1 << index));
    bits.filter(move |bit| mask & bit.bits() != 0)
}

/// Sets the real, effective and saved ids. These calls bypass libc, which after a raw clone may
/// still believe in threads that it would have to tell.
pub fn set_ids(uid: u32, gid: u32) -> Result<()> {
    let (user, group) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_res_gid(group, group, group).with_context(|| format!("set gid {gid}"))?;
    thread::set_thread_res_uid(user, user, user).with_context(|| format!("set uid {uid}"))?;
    // A change of ids resets this to the host's fs.suid_dumpable.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("become non-dumpable")
}

impl Credentials {
    /// Takes on these credentials for good. Returns a warning for each capability that can't be
    /// granted, which the specification says is no error.
    ///
    /// `rootless` accepts that an ordinary user's namespace can't drop that user's groups.
    pub fn assume(&self, rootless: bool) -> Result<Vec<String>> {
        let wanted = self.capabilities;
        let before = thread::capabilities(None).context("read the capabilities")?;
        let held = before.permitted.bits();
        limit_bounding_set(wanted.bounding)?;
        self.set_groups(rootless)?;
        let mut admin = CapabilitySet::empty();
        admin.set(CapabilitySet::SYS_ADMIN, self.admin_until_exec);
        // The kernel clears this again at `execve`.
        thread::set_keep_capabilities(true)
            .context("keep capabilities across the change of user")?;
        set_ids(self.uid, self.gid)?;

        let permitted = wanted.permitted & held;
        let inheritable = wanted.inheritable & held & wanted.bounding;
        let sets = CapabilitySets {
            effective: CapabilitySet::from_bits_retain(wanted.effective & permitted) | admin,
            permitted: CapabilitySet::from_bits_retain(permitted) | admin,
            inheritable: CapabilitySet::from_bits_retain(inheritable),
        };
        thread::set_capabilities(None, sets).context("set the capabilities")?;
        let ambient = wanted.ambient & permitted & inheritable;
        if inheritable != 0 {
            thread::clear_ambient_capability_set().context("clear the ambient capabilities")?;
        }
        for capability in single_bits(ambient) {
            thread::configure_capability_in_ambient_set(capability, true)
                .with_context(|| format!("raise the ambient capability {capability:?}"))?;
        }

        let mut warnings = Vec::new();
        let mut warn = |why: &str, missing: u64| {
            let names = || capability_names(missing).join(", ");
            warnings.extend((missing != 0).then(|| format!("can't {why} {}", names())));
        };
        let lacking = wanted.permitted & !permitted;
        warn("grant capabilities that the runtime lacks", lacking);
        let unpermitted = wanted.effective & held & !permitted;
        warn("make effective what is not permitted", unpermitted);
        let uninheritable = wanted.inheritable & !inheritable;
        warn("make capabilities inheritable", uninheritable);
        for name in capability_names(wanted.ambient & !ambient) {
            let why = "it has to be permitted and inheritable";
            warnings.push(format!("can't raise ambient capability {name}: {why}"));
        }
        Ok(warnings)
    }

    fn set_groups(&self, rootless: bool) -> Result<()> {
        let groups: Vec<Gid> = self.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let has_none = || rustix::process::getgroups().is_ok_and(|current| current.is_empty());
        match thread::set_thread_groups(&groups) {
            // The user namespace denies setgroups.
            Err(Errno::PERM) if rootless || has_none() => Ok(()),
            result => result.with_context(|| format!("set the groups {:?}", self.groups)),
        }
    }
}

/// Goes on until the kernel knows no more, so a capability newer than this binary is dropped too.
fn limit_bounding_set(keep: u64) -> Result<()> {
    for capability in single_bits(!keep) {
        // Every supported kernel knows the capabilities up to CAP_CHECKPOINT_RESTORE.
        let may_be_unknown = capability.bits() > CapabilitySet::CHECKPOINT_RESTORE.bits();
        let dropped = thread::remove_capability_from_bounding_set(capability);
        if may_be_unknown && dropped == Err(Errno::INVAL) {
            break;
        }
        dropped.with_context(|| format!("drop {capability:?} from the bounding set"))?;
    }
    Ok(())
}
