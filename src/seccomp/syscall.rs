//! System call names, and their numbers in each ABI.
//!
//! `seccomp/syscalls.txt` is indexed while compiling. The result holds offsets and no pointers,
//! since a static PIE relocates every pointer each time it starts.

/// A calling convention, in the order of the table's columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abi {
    X86_64,
    X32,
    I386,
    Aarch64,
    Arm,
}

/// Numbers are packed into this many slots, in their order. The last slot has no call in any ABI.
pub const SLOTS: usize = 600;
/// Where the private calls of arm begin, as a slot and as a number.
const ARM_PRIVATE: (usize, u32) = (580, 0xf_0000);
const X32_BIT: u32 = 0x4000_0000;

impl Abi {
    #[cfg(target_arch = "x86_64")]
    pub const NATIVE: Self = Self::X86_64;
    #[cfg(target_arch = "aarch64")]
    pub const NATIVE: Self = Self::Aarch64;

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "SCMP_ARCH_X86_64" => Self::X86_64,
            "SCMP_ARCH_X32" => Self::X32,
            "SCMP_ARCH_X86" => Self::I386,
            "SCMP_ARCH_AARCH64" => Self::Aarch64,
            "SCMP_ARCH_ARM" => Self::Arm,
            _ => return None,
        })
    }

    /// The `AUDIT_ARCH_*` value that the kernel shows to a filter.
    pub fn audit_arch(self) -> u32 {
        match self {
            Self::X86_64 | Self::X32 => 0xc000_003e,
            Self::I386 => 0x4000_0003,
            Self::Aarch64 => 0xc000_00b7,
            Self::Arm => 0x4000_0028,
        }
    }

    /// The bits of an argument that are compared.
    pub fn argument_mask(self) -> u64 {
        match self {
            Self::X86_64 | Self::Aarch64 => u64::MAX,
            Self::X32 | Self::I386 | Self::Arm => u32::MAX.into(),
        }
    }

    /// The number that the kernel shows to a filter for the call in `slot`.
    pub fn number(self, slot: usize) -> u32 {
        match self {
            Self::X32 => X32_BIT + slot as u32,
            Self::Arm if slot >= ARM_PRIVATE.0 => ARM_PRIVATE.1 + (slot - ARM_PRIVATE.0) as u32,
            _ => slot as u32,
        }
    }
}

/// A call that at least one ABI has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syscall(u16);

impl Syscall {
    pub fn named(name: &str) -> Option<Self> {
        let mut bucket = hash(name.as_bytes(), 0, name.len());
        loop {
            let call = Self(TABLE.buckets[bucket]);
            if call.0 == NONE {
                return None;
            }
            if call.name() == name {
                return Some(call);
            }
            bucket = (bucket + 1) % BUCKETS;
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..TABLE.count).map(Self)
    }

    /// Words the complaint about a name that [`Self::named`] doesn't know.
    pub fn unknown(name: &str) -> String {
        let lower = name.to_ascii_lowercase();
        let distance = |known: &&str| strsim::osa_distance(&lower, known);
        let nearest = Self::all().map(Self::name).min_by_key(distance);
        let nearest = nearest.unwrap_or_default();
        format!("unknown system call {name:?}; the nearest name is {nearest:?}")
    }

    pub fn name(self) -> &'static str {
        let row = &TABLE.rows[usize::from(self.0)];
        &TEXT[row.start.into()..row.end.into()]
    }

    pub fn slot(self, abi: Abi) -> Option<usize> {
        let slot = TABLE.rows[usize::from(self.0)].slots[abi as usize];
        (slot != NONE).then_some(slot.into())
    }

    /// The slot of i386's `socketcall` or `ipc`, and the first argument that makes it this call.
    pub fn multiplexed(self) -> Option<(usize, u64)> {
        const SOCKETCALL: usize = 102;
        const IPC: usize = 117;
        let name = self.name();
        let find = |slot, first: u64, names: &[&str]| {
            let position = names.iter().position(|it| *it == name)?;
            Some((slot, first + position as u64))
        };
        find(SOCKETCALL, 1, SOCKET_CALLS.as_flattened())
            .or_else(|| find(IPC, 1, &["semop", "semget", "semctl", "semtimedop"]))
            .or_else(|| find(IPC, 11, &["msgsnd", "msgrcv", "msgget", "msgctl"]))
            .or_else(|| find(IPC, 21, &["shmat", "shmdt", "shmget", "shmctl"]))
    }
}

/// The calls behind `socketcall`, in the order of their selectors.
const SOCKET_CALLS: [[&str; 4]; 5] = [
    ["socket", "bind", "connect", "listen"],
    ["accept", "getsockname", "getpeername", "socketpair"],
    ["send", "recv", "sendto", "recvfrom"],
    ["shutdown", "setsockopt", "getsockopt", "sendmsg"],
    ["recvmsg", "accept4", "recvmmsg", "sendmmsg"],
];

const NONE: u16 = u16::MAX;
const BUCKETS: usize = 2048;
static TEXT: &str = include_str!("../../seccomp/syscalls.txt");
static TABLE: Table = Table::index(TEXT.as_bytes());

#[derive(Clone, Copy)]
struct Row {
    start: u16,
    end: u16,
    slots: [u16; 5],
}

struct Table {
    count: u16,
    rows: [Row; SLOTS],
    /// Row numbers by the hash of their name, with linear probing.
    buckets: [u16; BUCKETS],
}

impl Table {
    /// Runs only in the compiler, so a table that doesn't fit fails the build.
    const fn index(text: &[u8]) -> Self {
        assert!(text.len() < NONE as usize);
        let blank = Row {
            start: 0,
            end: 0,
            slots: [NONE; 5],
        };
        let mut table = Self {
            count: 0,
            rows: [blank; SLOTS],
            buckets: [NONE; BUCKETS],
        };
        let mut at = 0;
        while text[at] == b'#' {
            at = find(text, at, b'\n') + 1;
        }
        while at < text.len() {
            let row = &mut table.rows[table.count as usize];
            let end = find(text, at, b' ');
            (row.start, row.end) = (at as u16, end as u16);
            let mut bucket = hash(text, at, end);
            while table.buckets[bucket] != NONE {
                bucket = (bucket + 1) % BUCKETS;
            }
            table.buckets[bucket] = table.count;
            at = end + 1;
            let mut column = 0;
            while column < row.slots.len() {
                (row.slots[column], at) = read_slot(text, at);
                column += 1;
            }
            table.count += 1;
        }
        table
    }
}

const fn find(text: &[u8], mut at: usize, byte: u8) -> usize {
    while text[at] != byte {
        at += 1;
    }
    at
}

/// Reads one column, and says where the next begins.
const fn read_slot(text: &[u8], mut at: usize) -> (u16, usize) {
    if text[at] == b'-' {
        return (NONE, at + 2);
    }
    let mut number = 0;
    while text[at] >= b'0' {
        number = number * 10 + (text[at] - b'0') as usize;
        at += 1;
    }
    if number >= ARM_PRIVATE.1 as usize {
        number -= ARM_PRIVATE.1 as usize - ARM_PRIVATE.0;
        assert!(number < SLOTS - 1);
    } else {
        assert!(number < ARM_PRIVATE.0 - 1);
    }
    (number as u16, at + 1)
}

const fn hash(text: &[u8], mut at: usize, end: usize) -> usize {
    let mut sum = 0usize;
    while at < end {
        sum = sum.wrapping_mul(33) ^ text[at] as usize;
        at += 1;
    }
    sum % BUCKETS
}
