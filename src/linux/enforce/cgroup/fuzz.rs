//! Takes the fuzzer through every translation of a bundle's resources. Nothing is written.

use super::devices::DevicePolicy;
use super::settings::History;
use super::{Cgroup, Scope, device_filter, files};
use bundle::Spec;

impl Cgroup {
    pub fn fuzz(spec: &Spec) {
        let (path, resources) = (&spec.linux.cgroups_path, &spec.linux.resources);
        assert!(!files::beneath(path).is_ok_and(|inner| inner.has_root()));
        let _ = DevicePolicy::reduce(&resources.devices).map(|it| device_filter::compile(&it));
        let v1 = "pids,memory,cpu,cpuset,blkio,hugetlb,rdma,net_cls,net_prio";
        for mut cgroup in ["", v1].map(Self::imaginary) {
            cgroup.scope = Scope::locate(path, "id", false).ok().map(|found| found.0);
            let _ = cgroup.annotate(&spec.annotations);
            let settings = cgroup.settings(resources, History::Unused);
            assert!(settings.iter().flatten().all(|it| !it.file.contains('/')));
        }
    }
}
