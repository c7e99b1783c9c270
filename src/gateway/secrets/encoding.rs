//! Undoes a response's compression, and refuses the encodings in which a value could not be found.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::body::{Buf, Bytes};

use crate::decrypt::words;

pub enum Decoder {
    None,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

/// Whether a charset writes ASCII's characters with other bytes: UTF-7, and IBM's code pages for EBCDIC.
fn is_foreign(charset: &str) -> bool {
    let name = charset.replace(['-', '_', '"', '\'', ' '], "");
    let page = ["xibm", "csibm", "ibm", "ccsid", "cp", ""]
        .into_iter()
        .find_map(|prefix| name.strip_prefix(prefix)?.parse::<u32>().ok());
    let extends_ascii = |page| matches!(page, 367 | 437 | 720..=819 | 850..=869 | 874 | 932 | 936 | 949 | 950 | 1250..=1258 | 65001);
    name.contains("ebcdic") || name.contains("utf7") || page.is_some_and(|it| !extends_ascii(it))
}

impl Decoder {
    /// `None` if the body could not be searched.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let codings = |name: &str, plain: &str| {
            let mut all = words(headers, name);
            all.retain(|it| !it.is_empty() && it != plain);
            all.join(",")
        };
        // gRPC and Connect compress message by message.
        let others = codings("transfer-encoding", "chunked")
            + &codings("grpc-encoding", "identity")
            + &codings("connect-content-encoding", "identity");
        // A client can ask for a charset in `Accept`.
        let types = words(headers, "content-type");
        let parameters = types.iter().flat_map(|it| it.split(';'));
        let mut charsets = parameters.filter_map(|it| it.trim().strip_prefix("charset="));
        match codings("content-encoding", "identity").as_str() {
            _ if !others.is_empty() || charsets.any(is_foreign) => None,
            "" => Some(Self::None),
            "gzip" | "x-gzip" => Some(Self::Gzip(MultiGzDecoder::new(Vec::new()).into())),
            "deflate" => Some(Self::Deflate(ZlibDecoder::new(Vec::new()).into())),
            _ => None,
        }
    }

    /// Takes from `bytes` only as much as fills a decoder's own buffer, however far the rest would grow.
    pub fn decode(&mut self, bytes: &mut Bytes) -> io::Result<Bytes> {
        let mut step = |decoder: &mut dyn Write| {
            match decoder.write(bytes)? {
                0 => return Err(io::ErrorKind::InvalidData.into()),
                count => bytes.advance(count),
            }
            match bytes.is_empty() {
                true => decoder.flush(),
                false => Ok(()),
            }
        };
        match self {
            Self::None => Ok(std::mem::take(bytes)),
            Self::Gzip(it) => step(it).map(|()| std::mem::take(it.get_mut()).into()),
            Self::Deflate(it) => step(it).map(|()| std::mem::take(it.get_mut()).into()),
        }
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(Vec::new()),
            Self::Gzip(it) => it.finish(),
            Self::Deflate(it) => it.finish(),
        }
    }
}
