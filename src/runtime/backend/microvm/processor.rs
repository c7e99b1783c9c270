//! What the host's processor offers a virtual machine.

use std::fs::File;
use std::io::{BufRead, BufReader};

use base::error::{Context, Result, ensure};

pub const KVM: &str = "/dev/kvm";

#[derive(Debug)]
pub struct Processor {
    /// Whether it has Intel's VT-x or AMD's SVM.
    virtualises: bool,
    /// The rate of its time-stamp counter.
    pub tsc_khz: Option<u64>,
}

impl Processor {
    pub fn probe() -> Result<Self> {
        let file = File::open("/proc/cpuinfo").context("open /proc/cpuinfo")?;
        Ok(Self::parse(BufReader::new(file)))
    }

    /// Only the first processor is read: on a large machine the kernel is slow to list them all.
    fn parse(cpuinfo: impl BufRead) -> Self {
        let lines = cpuinfo.lines().map_while(Result::ok);
        let first = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let field = |name| {
            let mut fields = first.iter().filter_map(|line| line.split_once(':'));
            Some(fields.find(|(key, _)| key.trim() == name)?.1.trim())
        };
        let mut flags = field("flags").unwrap_or_default().split(' ');
        // On x86 this is twice the counter's rate in MHz, whatever the clock does now.
        let bogomips = field("bogomips").and_then(|it| it.parse::<f64>().ok());
        Self {
            virtualises: flags.any(|flag| matches!(flag, "vmx" | "svm")),
            tsc_khz: bogomips.map(|it| (it * 500.0) as u64),
        }
    }

    /// That `/dev/kvm` opens proves nothing: some hosts offer a KVM that is done in software, and
    /// on which an ordinary kernel hangs.
    pub fn check_kvm(&self) -> Result<()> {
        ensure!(
            self.virtualises,
            "the processor shows neither vmx nor svm in /proc/cpuinfo"
        );
        let device = File::options().read(true).write(true).open(KVM);
        device.map(drop).with_context(|| format!("open {KVM}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_flags_vmx_and_svm_count_as_virtualisation() {
        let virtualises = |text: &str| Processor::parse(text.as_bytes()).virtualises;
        assert!(virtualises("flags\t\t: fpu vmx sse\n"));
        assert!(virtualises("flags\t\t: fpu svm\n"));
        assert!(!virtualises(
            "model name\t: vmx\nflags\t\t: fpu svm_lock hypervisor\n"
        ));
    }

    #[test]
    fn the_counter_runs_at_half_the_bogomips() {
        let processor = Processor::parse(&b"bogomips\t: 5200.00\n\nbogomips\t: 1.00\n"[..]);
        assert_eq!(processor.tsc_khz, Some(2_600_000));
    }
}
