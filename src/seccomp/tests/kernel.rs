//! Installs filters on the real kernel, each in a thread of its own.

use std::{fs, os::fd::AsRawFd, process::Command, thread};

use proptest::prelude::*;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, netlink, socket};

use super::*;
use crate::FLAGS;

fn in_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let start = || {
        rustix::thread::set_no_new_privs(true).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(start).join().unwrap())
}

fn under(profile: Profile, work: impl FnOnce() + Send) {
    let filter = Filter::compile(&[profile]).unwrap();
    in_thread(|| {
        assert!(filter.install().unwrap().is_none());
        work()
    })
}

#[test]
fn the_tiers_let_a_shell_run_and_stop_what_works_without_them() {
    let protocol = Some(netlink::KOBJECT_UEVENT);
    let events = || socket(AddressFamily::NETLINK, SocketType::RAW, protocol).map(drop);
    assert_eq!(events(), Ok(()));
    for tier in tiers() {
        under(tier, || {
            assert_eq!(events(), Err(Errno::PROTONOSUPPORT));
            let script = ["-c", "echo confined | cat"];
            let output = Command::new("sh").args(script).output().unwrap();
            assert_eq!(output.stdout, b"confined\n");
            assert_eq!(thread::spawn(|| 1).join().unwrap(), 1);
        });
    }
}

#[test]
fn the_kernel_compares_all_64_bits_and_returns_the_rules_errno() {
    let above = json!({"index": 1, "op": "SCMP_CMP_GT", "value": 0x1_0000_0005u64});
    let rule = json!({"names": ["lseek"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EDOM, "args": [above]});
    let file = tempfile::tempfile().unwrap();
    under(with_rule(rule), || {
        let seek = |offset| rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(offset)).err();
        assert_eq!([6, 0x1_0000_0005].map(seek), [None; 2]);
        let greater = [0x1_0000_0006, 0x2_0000_0000];
        assert_eq!(greater.map(seek), [Some(Errno::DOM); 2]);
    });
}

#[test]
fn a_notifying_filter_gives_a_listener() {
    let rule = json!({"names": ["getcwd"], "action": "SCMP_ACT_NOTIFY"});
    // WAIT_KILLABLE_RECV is newer than the oldest supported kernel.
    let spec = json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": FLAGS[..3], "listenerPath": "/agent", "syscalls": [rule]});
    let filter = Filter::compile(&[from_bundle(spec), standard()]).unwrap();
    assert!(filter.notifies());
    in_thread(|| {
        let listener = filter.install().unwrap().unwrap();
        let link = fs::read_link(format!("/proc/thread-self/fd/{}", listener.as_raw_fd())).unwrap();
        assert_eq!(link.to_str(), Some("anon_inode:seccomp notify"));
    });
}

proptest! {
    #![proptest_config(generate::seeded(48))]

    #[test]
    fn the_kernel_accepts_generated_programs(specs in prop::collection::vec(generate::tangled(), 1..3)) {
        let profiles: Vec<_> = specs.iter().map(|spec| Profile::from_spec(spec).unwrap()).collect();
        let mut filter = Filter::compile(&profiles).unwrap();
        // The thread has to survive. Every jump and load is still checked.
        for instruction in filter.program.iter_mut().filter(|instruction| instruction.code == 0x06) {
            instruction.k = libc::SECCOMP_RET_ALLOW;
        }
        in_thread(|| filter.install()).unwrap();
    }
}
