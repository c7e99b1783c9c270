//! The image's `/etc/passwd`. It supplies a home folder and a name, and never a setting.

use super::rootfs::Root;
use crate::bundle::ContainerPath;
use crate::error::{Context, Result};
use crate::input::MIB;

pub struct Passwd(Vec<u8>);

impl Passwd {
    pub const SIZE_LIMIT: u64 = 8 * MIB;

    /// An image with no such file has no users.
    pub fn read(root: &Root) -> Result<Self> {
        Ok(Self(
            root.read(&ContainerPath::new("/etc/passwd"), Self::SIZE_LIMIT)?
                .unwrap_or_default(),
        ))
    }

    /// The home folder of the first user with this uid.
    pub fn home(&self, uid: u32) -> Option<&[u8]> {
        let home = self.entry(uid)?.split(|&byte| byte == b':').nth(5)?;
        (!home.is_empty() && !home.contains(&0)).then_some(home)
    }

    /// The file with a user called `stockade` added, unless it has that uid already.
    pub fn with_user(self, uid: u32, gid: u32, home: &str) -> Vec<u8> {
        // git takes an author's name from the fifth field, and won't commit without one.
        self.with_entry(
            uid,
            &format!("stockade:x:{uid}:{gid}:Stockade:{home}:/bin/sh\n"),
        )
    }

    /// The image's `/etc/group`, which has its ids in the same field, with a group added in the same way. Nothing
    /// that confines depends on it, so one that can't be read stops no start.
    pub fn groups_with(root: &Root, gid: u32) -> Vec<u8> {
        Self::groups(root)
            .unwrap_or(Self(Vec::new()))
            .with_entry(gid, &format!("stockade:x:{gid}:\n"))
    }

    pub fn groups(root: &Root) -> Result<Self> {
        Ok(Self(
            root.read(&ContainerPath::new("/etc/group"), Self::SIZE_LIMIT)?
                .unwrap_or_default(),
        ))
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

    /// The uid, the gid and the home for `USER[:GROUP]`, each a name or a number.
    pub fn resolve(&self, groups: &Self, text: &str) -> Result<(u32, u32, Option<String>)> {
        let (user, group) = text
            .split_once(':')
            .map_or((text, None), |(user, group)| (user, Some(group)));
        let field = |entry: &[u8], index| {
            str::from_utf8(entry.split(|&byte| byte == b':').nth(index)?)
                .ok()?
                .parse::<u32>()
                .ok()
        };
        let id = |file: &Self, name: &str, kind: &str| {
            let named = || {
                file.0
                    .split(|&byte| byte == b'\n')
                    .find(|line| line.starts_with(format!("{name}:").as_bytes()))
            };
            let id = name
                .parse()
                .ok()
                .or_else(|| field(named()?, 2))
                .filter(|&it| it <= i32::MAX as u32);
            id.with_context(|| {
                format!(
                    "there is no {kind} {:?}",
                    String::from_iter(name.chars().take(64))
                )
            })
        };
        let uid = id(self, user, "user")?;
        let gid = match group {
            Some(group) => id(groups, group, "group")?,
            None => self.entry(uid).and_then(|it| field(it, 3)).unwrap_or(uid),
        };
        Ok((
            uid,
            gid,
            self.home(uid).map(|it| String::from_utf8_lossy(it).into()),
        ))
    }

    fn entry(&self, uid: u32) -> Option<&[u8]> {
        let uid = uid.to_string();
        let has_uid =
            |line: &&[u8]| line.split(|&byte| byte == b':').nth(2) == Some(uid.as_bytes());
        let lines = self.0.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        lines.filter(|line| !line.starts_with(b"#")).find(has_uid)
    }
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
        let passwd = Passwd::from(
            b"#x:x:7:7::/comment:\n\xff\n:::\nme:x:7:7::/home/me:/bin/sh\r\n".to_vec(),
        );
        assert_eq!(passwd.home(7), Some(&b"/home/me"[..]));
        assert_eq!(passwd.home(0), None);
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
