//! The names that an engine knows Stockade by, and what a workload sees under each.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    Trusted,
    Standard,
    Untrusted,
    Microvm,
}

impl Handler {
    /// A script whose output tells the tiers apart.
    pub const PROBE: &str =
        "echo $(id -u) $(uname -r) $(awk '/^CapBnd/ {print $2}' /proc/self/status)";

    pub fn confines(self) -> bool {
        self != Self::Trusted
    }

    pub fn has_guest_kernel(self) -> bool {
        matches!(self, Self::Untrusted | Self::Microvm)
    }

    /// Checks what [`Self::PROBE`] printed in a container that asked for root.
    #[track_caller]
    pub fn assert_applied(self, probed: &str) {
        let [uid, kernel, capabilities] = probed.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("the probe printed {probed:?}");
        };
        let host = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        assert_eq!(uid, if self.confines() { "65532" } else { "0" }, "{probed}");
        assert_eq!(
            capabilities == "0000000000000000",
            self.confines(),
            "{probed}"
        );
        assert_eq!(kernel != host.trim(), self.has_guest_kernel(), "{probed}");
    }
}

impl fmt::Display for Handler {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "stockade-{}", format!("{self:?}").to_lowercase())
    }
}

/// Makes a test for each tier out of each function that takes a [`Handler`].
#[macro_export]
macro_rules! in_each_tier {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use $crate::rig::Handler;

            #[test]
            fn trusted() {
                super::$case(Handler::Trusted);
            }

            #[test]
            fn standard() {
                super::$case(Handler::Standard);
            }

            #[test]
            fn untrusted() {
                super::$case(Handler::Untrusted);
            }
        }
    )+};
}

/// The rigs' profiles that have a list, one on each backend.
#[derive(Clone, Copy, Debug)]
pub enum Profile {
    Web,
    Agent,
    Machine,
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "stockade-{}", format!("{self:?}").to_lowercase())
    }
}

/// Makes a test for each backend out of each function that takes a [`Profile`].
#[macro_export]
macro_rules! in_each_profile {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use $crate::rig::Profile;

            #[test]
            fn native() {
                super::$case(Profile::Web);
            }

            #[test]
            fn runsc() {
                super::$case(Profile::Agent);
            }

            #[test]
            fn microvm() {
                super::$case(Profile::Machine);
            }
        }
    )+};
}

/// The rigs' profiles with a contained root, one on each backend.
#[derive(Clone, Copy, Debug)]
pub enum Contained {
    Native,
    Runsc,
    Microvm,
}

impl Contained {
    pub const ALL: [Self; 3] = [Self::Native, Self::Runsc, Self::Microvm];

    /// A script that prints `0 0 70` if it is root, owns its image, and can give a file away.
    pub const PROBE: &str =
        "touch /etc/own && chown 70 /etc/own && echo $(id -u) $(stat -c %u /bin /etc/own)";

    /// The handler whose `owned_host_paths` has `/tmp/owned`.
    pub fn as_owner(self) -> String {
        self.to_string().replace("contained", "owner")
    }
}

impl fmt::Display for Contained {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "stockade-contained{}",
            ["", "-runsc", "-vm"][*self as usize]
        )
    }
}

/// Makes a test in `standard` and one under gVisor out of each function that takes a [`Contained`].
#[macro_export]
macro_rules! when_contained {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use $crate::rig::Contained;
            #[test]
            fn native() { super::$case(Contained::Native); }
            #[test]
            fn runsc() { super::$case(Contained::Runsc); }
        }
    )+};
}
