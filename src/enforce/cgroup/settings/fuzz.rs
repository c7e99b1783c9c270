//! Takes the fuzzer through every translation of a bundle's resources. Nothing is written.

use super::Moment;
use crate::bundle::Spec;
use crate::enforce::cgroup::devices::DevicePolicy;
use crate::enforce::cgroup::systemd::Scope;
use crate::enforce::cgroup::{Cgroup, Hierarchy, device_filter, locate};

impl Cgroup {
    pub fn fuzz(spec: &Spec) {
        let (path, resources) = (&spec.linux.cgroups_path, &spec.linux.resources);
        assert!(!locate::beneath(path).is_ok_and(|inner| inner.has_root()));
        let _ = DevicePolicy::reduce(&resources.devices).map(|it| device_filter::compile(&it));
        for name in [
            "",
            "pids,memory,cpu,cpuset,blkio,hugetlb,rdma,net_cls,net_prio",
        ] {
            let mut cgroup = Self {
                hierarchies: vec![Hierarchy {
                    name: name.into(),
                    v2: name.is_empty(),
                    path: "/nowhere".into(),
                }],
                mark: String::new(),
                rootless: false,
                scope: Scope::locate(path, "id", false).ok().map(|found| found.0),
            };
            let _ = cgroup.annotate(&spec.annotations);
            let settings = cgroup.settings(resources, Moment::Fresh);
            assert!(settings.iter().flatten().all(|it| !it.file.contains('/')));
        }
    }
}
