//! The DNS names that identify two workers to each other in a TLS handshake.

use ringleader_shared::ids::MemberId;

/// Returns the wildcard name in the certificate of worker `member_id`.
pub fn format_certificate_name(member_id: MemberId) -> String {
    format!("*.m{member_id}.ringleader")
}

/// Returns the SNI name that `client_id` sends when it connects to `server_id`. It identifies the client,
/// and only the certificate of `server_id` matches it, so a handshake with any other rank fails.
pub fn format_server_name(client_id: MemberId, server_id: MemberId) -> String {
    format!("m{client_id}.m{server_id}.ringleader")
}

/// Returns the client id in `name`, if it is a [`format_server_name`] result for `server_id`.
pub fn parse_client_id(name: &str, server_id: MemberId) -> Option<MemberId> {
    let client_id = MemberId(u64::from_str_radix(name.strip_prefix('m')?.split('.').next()?, 16).ok()?);
    (name == format_server_name(client_id, server_id)).then_some(client_id)
}
