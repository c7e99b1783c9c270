//! The image's `/etc/passwd` and `/etc/group`. They say who a user is, and the policy then judges that.

use std::collections::BTreeSet;

use super::rootfs::Root;
use base::error::{Context, Result, ensure};
use base::input::MIB;
use bundle::ContainerPath;

/// The most groups that fit in one message from a sandbox.
const MOST_GROUPS: usize = 4096;

pub struct Passwd(Vec<u8>);

#[derive(Debug, PartialEq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// In order, with `gid` among them.
    pub groups: Vec<u32>,
    pub home: Option<String>,
}

impl Passwd {
    pub const SIZE_LIMIT: u64 = 8 * MIB;

    /// An image with no such file has no users.
    pub fn read(root: &Root) -> Result<Self> {
        Self::read_file(root, "/etc/passwd")
    }

    /// The image's `/etc/group`, which has its names and ids in the same fields.
    pub fn groups(root: &Root) -> Result<Self> {
        Self::read_file(root, "/etc/group")
    }

    fn read_file(root: &Root, path: &str) -> Result<Self> {
        let contents = root.read(&ContainerPath::new(path), Self::SIZE_LIMIT)?;
        Ok(Self(contents.unwrap_or_default()))
    }

    /// The home folder of the first user with this uid.
    pub fn home(&self, uid: u32) -> Option<&[u8]> {
        home(self.entry(uid)?)
    }

    /// The file with a user called `stockade` added, unless it has that uid already.
    pub fn with_user(self, uid: u32, gid: u32, home: &str) -> Vec<u8> {
        // git takes an author's name from the fifth field, and won't commit without one.
        let line = format!("stockade:x:{uid}:{gid}:Stockade:{home}:/bin/sh\n");
        self.with_entry(uid, &line)
    }

    /// The image's `/etc/group`, with a group added in the same way. No confinement depends on that
    /// file, so a start goes on if it can't be read.
    pub fn groups_with(root: &Root, gid: u32) -> Vec<u8> {
        let groups = Self::groups(root).unwrap_or(Self(Vec::new()));
        groups.with_entry(gid, &format!("stockade:x:{gid}:\n"))
    }

    fn with_entry(mut self, id: u32, line: &str) -> Vec<u8> {
        if self.entry(id).is_none() {
            if self.0.last().is_some_and(|&byte| byte != b'\n') {
                self.0.push(b'\n');
            }
            self.0.extend(line.bytes());
        }
        self.0
    }

    /// Who `USER[:GROUP]` is, as the image specification has it. Each part is a name or a number. A user has the
    /// groups that list it unless a group is given, and a uid with no entry has group 0.
    pub fn resolve(&self, groups: &Self, text: &str) -> Result<Account> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let (uid, entry) = self.find(user, "user")?;
        let gid = match group {
            "" => entry.and_then(|it| id(field(it, 3)?)).unwrap_or(0),
            _ => groups.find(group, "group")?.0,
        };
        let name = entry.and_then(|it| field(it, 0));
        let member = name.filter(|it| group.is_empty() && !it.is_empty());
        let listed = groups.lines().filter_map(|line| {
            let mut members = field(line, 3)?.split(|&byte| byte == b',');
            members.find(|it| Some(it.trim_ascii()) == member)?;
            id(field(line, 2)?)
        });
        let all = BTreeSet::from_iter(listed.chain([gid]));
        ensure!(
            all.len() <= MOST_GROUPS,
            "the user {uid} is in more than {MOST_GROUPS} groups"
        );
        let home = entry.and_then(home);
        Ok(Account {
            uid,
            gid,
            groups: Vec::from_iter(all),
            home: home.map(|it| String::from_utf8_lossy(it).into()),
        })
    }

    /// The id for a name or a number, and its entry. Only a number can do without one.
    fn find(&self, name: &str, kind: &str) -> Result<(u32, Option<&[u8]>)> {
        let is_named = |line: &&[u8]| !name.is_empty() && field(line, 0) == Some(name.as_bytes());
        let mut lines = self.lines().filter(is_named);
        let named = || lines.find_map(|line| Some((id(field(line, 2)?)?, Some(line))));
        let numbered = id(name.as_bytes()).map(|it| (it, self.entry(it)));
        let found = numbered.or_else(named).filter(|it| it.0 <= i32::MAX as u32);
        let shown = String::from_iter(name.chars().take(64));
        found.with_context(|| format!("there is no {kind} {shown:?}"))
    }

    fn entry(&self, wanted: u32) -> Option<&[u8]> {
        self.lines()
            .find(|line| field(line, 2).and_then(id) == Some(wanted))
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let lines = self.0.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        lines.filter(|line| !line.starts_with(b"#"))
    }
}

fn field(entry: &[u8], index: usize) -> Option<&[u8]> {
    entry.split(|&byte| byte == b':').nth(index)
}

fn id(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn home(entry: &[u8]) -> Option<&[u8]> {
    field(entry, 5).filter(|it| !it.is_empty() && !it.contains(&0))
}

impl From<Vec<u8>> for Passwd {
    fn from(contents: Vec<u8>) -> Self {
        Self(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junk_lines_are_passed_over() {
        let text = b"#x:x:7:7::/comment:\n\xff\n:::\nme:x:7:7::/home/me:/bin/sh\r\n";
        let passwd = Passwd::from(text.to_vec());
        assert_eq!(passwd.home(7), Some(&b"/home/me"[..]));
        assert_eq!(passwd.home(0), None);
    }

    #[test]
    fn each_form_of_a_user_resolves_as_the_image_specification_says() {
        let users = Passwd::from(b"dev:x:7:8::/dev:\r\ntwin:x:7:9::/twin:\n:x:3:3::/:".to_vec());
        let groups = b"#old:x:1:dev\na:x:20:x,dev\r\nb:x:21:developer\nc:x:22:twin\nd:x:23:\n";
        let groups = Passwd::from(groups.to_vec());
        for (text, uid, gid, all, home) in [
            ("dev", 7, 8, &[8, 20][..], Some("/dev")),
            ("7", 7, 8, &[8, 20], Some("/dev")),
            ("dev:", 7, 8, &[8, 20], Some("/dev")),
            ("twin", 7, 9, &[9, 22], Some("/twin")),
            ("dev:b", 7, 21, &[21], Some("/dev")),
            ("dev:5", 7, 5, &[5], Some("/dev")),
            ("7:b", 7, 21, &[21], Some("/dev")),
            ("3", 3, 3, &[3], Some("/")),
            ("99", 99, 0, &[0], None),
            ("99:98", 99, 98, &[98], None),
        ] {
            let expected = Account {
                uid,
                gid,
                groups: all.into(),
                home: home.map(Into::into),
            };
            assert_eq!(users.resolve(&groups, text), Ok(expected), "{text}");
        }
        let out_of_range = ["-1", "4294967295", "4294967296"];
        let unknown = ["", ":a", "de", "dev:old", "dev:a:x"];
        for text in unknown.into_iter().chain(out_of_range) {
            assert!(users.resolve(&groups, text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_user_is_added_once_on_a_line_of_its_own() {
        let added = Passwd::from(b"root:x:0:0::/root:".to_vec()).with_user(9, 8, "/h");
        assert_eq!(
            added,
            b"root:x:0:0::/root:\nstockade:x:9:8:Stockade:/h:/bin/sh\n"
        );
        assert_eq!(Passwd::from(added.clone()).with_user(9, 8, "/h"), added);
    }
}
