//! What the built-in profiles allow and deny.

use super::*;
use Action::Allow;

#[track_caller]
fn expect(action: Action, name: &str, args: &[u64]) {
    for tier in tiers() {
        assert_eq!(outcome(&[tier], name, args), action, "{name}{args:x?}");
    }
}

#[test]
fn every_name_in_the_tiers_is_a_system_call() {
    let rules = tier_specs().into_iter().flat_map(|spec| spec.syscalls);
    for name in rules.flat_map(|rule| rule.names) {
        assert!(Syscall::named(&name).is_some(), "{name}");
    }
}

#[test]
fn dangerous_subsystems_are_left_out() {
    let names = "io_uring_setup io_uring_enter io_uring_register bpf perf_event_open userfaultfd add_key keyctl \
        request_key mount umount2 pivot_root fsopen fsmount move_mount open_tree open_tree_attr mount_setattr setns \
        open_by_handle_at init_module finit_module kexec_load reboot swapon syslog clock_settime acct fanotify_init";
    for name in names.split(' ') {
        expect(EPERM, name, &[]);
    }
}

#[test]
fn threads_and_processes_can_be_made_but_no_namespaces() {
    use libc::*;
    let thread = CLONE_VM | CLONE_THREAD | CLONE_SIGHAND;
    expect(Allow, "clone", &[thread as u64]);
    expect(Allow, "unshare", &[CLONE_FS as u64]);
    expect(Action::NOT_IMPLEMENTED, "clone3", &[]);
    let denied = super::EPERM;
    for flag in [
        CLONE_NEWNS,
        CLONE_NEWCGROUP,
        CLONE_NEWUTS,
        CLONE_NEWIPC,
        CLONE_NEWUSER,
        CLONE_NEWPID,
        CLONE_NEWNET,
    ] {
        expect(denied, "clone", &[(flag | SIGCHLD) as u64]);
        expect(denied, "unshare", &[flag as u64]);
    }
    expect(denied, "unshare", &[CLONE_NEWTIME as u64]);
}

#[test]
fn typing_into_the_terminal_is_denied_whatever_the_upper_half_holds() {
    for upper in [0, 1 << 32, u64::MAX << 32] {
        expect(EPERM, "ioctl", &[0, upper | libc::TIOCSTI]);
        expect(EPERM, "ioctl", &[0, upper | libc::TIOCLINUX]);
        expect(Allow, "ioctl", &[0, upper | libc::TIOCGWINSZ]);
    }
}

#[test]
fn only_ordinary_sockets_can_be_made() {
    use libc::*;
    const SOCK_PACKET: i32 = 10;
    let socket = |action, args: [i32; 3]| expect(action, "socket", &args.map(|arg| arg as u64));
    let denied = super::EPERM;
    for family in [AF_INET, AF_INET6] {
        let stream = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
        socket(Allow, [family, stream, 0]);
        socket(Allow, [family, SOCK_DGRAM, IPPROTO_UDP]);
        socket(Allow, [family, SOCK_RAW, IPPROTO_ICMPV6]);
        socket(denied, [family, SOCK_STREAM, IPPROTO_SCTP]);
        socket(denied, [family, SOCK_SEQPACKET, 0]);
        socket(denied, [family, SOCK_PACKET, 0]);
    }
    socket(Allow, [AF_UNIX, SOCK_SEQPACKET, 0]);
    socket(Allow, [AF_NETLINK, SOCK_RAW, NETLINK_ROUTE]);
    let unsupported = Action::Errno(EPROTONOSUPPORT as u16);
    socket(unsupported, [AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER]);
    let ordinary = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];
    for family in (0..64).filter(|family| !ordinary.contains(family)) {
        socket(denied, [family, SOCK_DGRAM, 0]);
    }
    expect(denied, "socketpair", &[AF_TIPC as u64]);
}

#[test]
fn a_debugger_can_turn_off_address_randomisation_and_nothing_riskier() {
    expect(Allow, "personality", &[libc::ADDR_NO_RANDOMIZE as u64]);
    expect(Allow, "personality", &[0xffff_ffff]);
    expect(EPERM, "personality", &[libc::READ_IMPLIES_EXEC as u64]);
}

#[test]
fn foreign_abis_are_killed_and_future_calls_get_enosys() {
    let on_both = |tier: Profile| [(tier.clone(), Abi::X86_64), (tier, Abi::Aarch64)];
    for (tier, native) in tiers().into_iter().flat_map(on_both) {
        let program = compile::program(&[tier], native).unwrap();
        let getpid = |abi| Call::new(abi, number(abi, "getpid")).run(&program);
        assert_eq!(getpid(native), Allow);
        for (abi, _) in ABIS.into_iter().filter(|it| it.0 != native) {
            assert_eq!(getpid(abi), Action::KillProcess);
        }
        for future in [500, 100_000, u32::MAX] {
            assert_eq!(Call::new(native, future).run(&program), ENOSYS);
        }
    }
}

#[test]
fn untrusted_allows_nothing_that_standard_denies() {
    let (both, untrusted) = (program(&tiers()), program(&tiers()[1..]));
    for call in generate::calls(Abi::NATIVE, &tier_specs()[1..]) {
        assert_eq!(call.run(&both), call.run(&untrusted), "{call:x?}");
    }
}

#[test]
fn untrusted_makes_no_device_but_dev_full() {
    for (kind, device, expected) in [
        (libc::S_IFIFO, 0, Action::Allow),
        (libc::S_IFCHR, libc::makedev(1, 7), Action::Allow),
        (libc::S_IFCHR, libc::makedev(1, 3), EPERM),
        (libc::S_IFBLK, libc::makedev(1, 7), EPERM),
    ] {
        let args = [0, 0, u64::from(kind | 0o600), device];
        let action = outcome(&tiers()[1..], "mknodat", &args);
        assert_eq!(action, expected, "{kind:o} {device}");
    }
}

#[test]
fn the_tiers_programs_stay_short() {
    for tier in tiers() {
        let length = program(&[tier]).len();
        assert!(length <= 136, "{length} instructions");
    }
}
