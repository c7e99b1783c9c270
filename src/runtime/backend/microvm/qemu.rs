//! Everything that is specific to QEMU: where it is, its command line and its jail.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::image;
use super::processor::{KVM, Processor};
use super::size::Size;
use crate::backend::console::Console;
use crate::backend::jail;
use crate::backend::protocol::{EXPORT_TAG, PORT_NAME};
use base::error::{Context, Result};
use base::process::Running;
use bundle::{ContainerPath, Device, Process};
use linux::network::taps;
use policy::{Accelerator, Layers, MicrovmSettings};
use seccomp::{Filter, Profile};

pub const PLACES: [&str; 2] = [
    "/usr/local/bin/qemu-system-x86_64",
    "/usr/bin/qemu-system-x86_64",
];

const PROFILE: &str = include_str!("../../../../seccomp/vmm.json");

// The descriptors that QEMU is given. It opens nothing else but files to read, and /dev/kvm.
const LINK: usize = 3;
const EXPORT: usize = 4;
const FIRST_TAP: usize = 5;

pub struct Qemu<'a> {
    pub settings: &'a MicrovmSettings,
    pub size: Size,
    pub landlock: bool,
    /// The far end of the guest's serial port.
    pub link: OwnedFd,
    /// A connection to virtiofsd.
    pub export: OwnedFd,
    pub taps: Vec<OwnedFd>,
}

impl Qemu<'_> {
    pub fn start(self, root: &Path, console: &Console) -> Result<Running> {
        let mut process = Process::default();
        (process.user.uid, process.user.gid) = (jail::USER, jail::USER);
        process.args = self.arguments()?;
        let mut spec = jail::spec(root, process);
        for name in image::FILES {
            let file = self.settings.image.join(name);
            let bind = jail::read_only_bind(&file, &format!("/guest/{name}"));
            spec.mounts.push(bind);
        }
        if self.settings.accelerator == Accelerator::Kvm {
            spec.linux.devices.push(kvm_device()?);
        }
        let filter = Filter::compile(&[Profile::parse(PROFILE)?])?;
        let layers = Layers {
            landlock: self.landlock,
            filter: Some(filter),
            strict: false,
        };
        let mut descriptors = vec![self.link, self.export];
        descriptors.extend(self.taps);
        jail::run(&spec, &layers, None, console, descriptors)
    }

    fn arguments(&self) -> Result<Vec<String>> {
        let (mib, cpus) = (self.size.ram() >> 20, self.size.cpus);
        // The cgroup bounds memory. A mapping larger than the VM is as harmless as on a large host.
        let mut kernel = String::from(
            "console=ttyS0 quiet panic=-1 reboot=t pci=off rdinit=/stockade \
             lsm=landlock audit=0 cryptomgr.notests sysctl.vm.overcommit_memory=1",
        );
        let processor = match self.settings.accelerator {
            // A workload has no use for virtual machines of its own, and nesting is a large surface.
            Accelerator::Kvm => "-accel kvm -cpu host,-vmx,-svm",
            Accelerator::Tcg => {
                // On a busy host an emulated kernel fails to measure its clock, and hangs.
                let rate = Processor::probe()?.tsc_khz;
                let khz = rate.context("/proc/cpuinfo does not give the clock's rate")?;
                kernel += &format!(" tsc_early_khz={khz} tsc=reliable no_timer_check");
                // Hardening is slow to emulate, and emulation is no boundary to begin with.
                kernel += " mitigations=off";
                // So is setting up tracing and a second source of randomness, which nothing in the guest uses.
                kernel += " initcall_blacklist=trace_eval_init,tracer_init_tracefs,init_kprobe_trace,jent_mod_init";
                // QEMU does not see virtiofsd write a program into a page, and would go on running the code that it had
                // translated from there. It does see the kernel clear the page.
                kernel += " init_on_alloc=1";
                // With erms and fsrm, memory would be copied one emulated byte at a time. QEMU 7.2 has got cmpxchg16b wrong.
                // It leaves out the guest's memory barriers unless a second CPU could come to have a thread of its own,
                // and without them a device and its driver can each wait for the other.
                "-accel tcg,thread=multi,tb-size=64 -cpu max,-cx16,-erms,-fsrm,-la57 -smp maxcpus=2"
            }
        };
        let mut words = format!(
            "-nodefaults -no-user-config -display none -no-reboot {processor} -smp cpus={cpus} -m {mib}M \
             -machine microvm,memory-backend=ram -global virtio-mmio.force-legacy=false \
             -object memory-backend-memfd,id=ram,size={mib}M,share=on \
             -kernel /guest/{} -initrd /guest/{} \
             -chardev stdio,id=console,signal=off -serial chardev:console \
             -device virtio-serial-device,max_ports=2 -chardev socket,id=link,fd={LINK} \
             -device virtserialport,chardev=link,nr=1,name={PORT_NAME} \
             -chardev socket,id=export,fd={EXPORT} \
             -device vhost-user-fs-device,chardev=export,tag={EXPORT_TAG}",
            image::KERNEL,
            image::INITRAMFS,
        );
        for slot in 0..self.taps.len() {
            let octets = taps::initial_mac(slot).map(|byte| format!("{byte:02x}"));
            let mac = octets.join(":");
            let fd = FIRST_TAP + slot;
            words += &format!(
                " -netdev tap,id=net{slot},fd={fd},vhost=off -device virtio-net-device,netdev=net{slot},mac={mac}"
            );
        }
        let mut arguments = vec![jail::find_program(&PLACES)?];
        arguments.extend(words.split(' ').map(String::from));
        arguments.extend(["-append".into(), format!("{kernel} -- guest-init")]);
        Ok(arguments)
    }
}

/// A node of the jail's own, so that the mode and group of the host's don't matter.
fn kvm_device() -> Result<Device> {
    let host = rustix::fs::stat(KVM).with_context(|| format!("examine {KVM}"))?;
    Ok(Device {
        path: ContainerPath::new(KVM),
        kind: "c".into(),
        major: rustix::fs::major(host.st_rdev),
        minor: rustix::fs::minor(host.st_rdev),
        file_mode: Some(0o600),
        uid: Some(jail::USER),
        gid: Some(jail::USER),
    })
}
