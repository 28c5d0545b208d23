"""A stand-in for S3, Google Cloud Storage and their token services, with one bucket named `bucket`.

It does what the services document and the S3 server of the other tests does not, and it checks
signatures. Every attribute of `Cloud` may be changed while it serves.
"""

import hashlib
import hmac
import http.server
import itertools
import json
import re
import ssl
import threading
from collections import namedtuple
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from support.s3_server import KEY_ID, SECRET_KEY

STORED_HEADERS = re.compile("cache-control|content-(encoding|type)|x-amz-(storage-class|server-side-.*)")
EVERYBODY = 'uri="http://acs.amazonaws.com/groups/global/AllUsers"'
GOOGLE_OWNER = '<Entry><Scope type="UserById"><ID>me</ID></Scope><Permission>FULL_CONTROL</Permission></Entry>'
GOOGLE_PUBLIC = '<Entry><Scope type="AllUsers"/><Permission>READ</Permission></Entry>'

Request = namedtuple("Request", "method key range login status")


@dataclass
class Stored:
    body: bytes
    headers: dict
    generation: int
    # For S3, a set of (permission, grantee). For Google, the text of the entries.
    acl: object

    @property
    def etag(self):
        return f'"{hashlib.md5(self.body).hexdigest()}"'


class Refusal(Exception):
    """A status and an error code."""


class Cloud(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, is_google=False, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.is_google = is_google
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.source = "gs://bucket" if is_google else "s3://bucket"
        self.lock = threading.Lock()
        self.generations = itertools.count(1000)
        self.objects = {}
        self.requests = []
        # Who gets in: key ids with their secrets, a test for bearer tokens, and whether strangers may read.
        self.keys = {KEY_ID: SECRET_KEY}
        self.accepts_token = lambda token: token == "token"
        self.is_public = False
        self.may_list = True
        self.hides_from_strangers = False
        # Called with each key, it says whether to answer 403.
        self.refuses = lambda key: False
        self.refuses_head = False
        self.refuses_acls = False
        self.ignores_suffix_ranges = False
        # By URL, if it is a dictionary.
        self.cache = None
        # For each path, a function from a request's headers and body to text or JSON, or to None for a refusal.
        self.token_services = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up when they have what they need."""

    def put(self, key, body, headers=None, acl=None):
        default = GOOGLE_OWNER if self.is_google else {("FULL_CONTROL", 'id="me"')}
        self.objects[key] = Stored(body, headers or {}, next(self.generations), acl or default)
        return self.objects[key]

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.source}/{prefix}"

    def download(self, folder):
        for key, stored in self.objects.items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(stored.body)
        return folder


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        self.key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.login = None
        with self.server.lock:
            try:
                is_for_token = url.path in self.server.token_services
                status, headers, body = self.issue_token(url.path) if is_for_token else self.serve()
            except Refusal as refusal:
                status, code = refusal.args
                headers, body = {}, f"<Error><Code>{code}</Code></Error>".encode()
            self.server.requests.append(Request(self.command, self.key, self.headers["Range"], self.login, status))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST = answer

    def issue_token(self, path):
        reply = self.server.token_services[path](self.headers, self.body.decode())
        if reply is None:
            raise Refusal(400, "")
        return 200, {}, (reply if isinstance(reply, str) else json.dumps(reply)).encode()

    def serve(self):
        cloud = self.server
        self.check_login()
        if self.login is None and cloud.hides_from_strangers:
            raise Refusal(404, "NoSuchKey")
        is_read = self.command in ("GET", "HEAD") and "acl" not in self.query
        if (self.login is None and not (cloud.is_public and is_read)) or cloud.refuses(self.key):
            raise Refusal(403, "AccessDenied")
        if self.command == "HEAD" and cloud.refuses_head:
            raise Refusal(403, "SignatureDoesNotMatch")
        if "list-type" in self.query:
            return self.listing()
        if "acl" in self.query:
            return self.acl()
        if self.command == "PUT":
            return self.store()
        if self.command == "DELETE":
            cloud.objects.pop(self.key, None)
            return 204, {}, b""
        return self.read()

    def check_login(self):
        header = self.headers["Authorization"]
        if header is None:
            return
        if header.startswith("Bearer "):
            self.login = header.removeprefix("Bearer ")
            if not self.server.accepts_token(self.login):
                raise Refusal(401, "AuthenticationRequired")
            return
        self.login, scope, signed, signature = re.search(
            r"=(.*?)/(.*), .*Headers=(.*), Signature=(.*)", header
        ).groups()
        if self.login not in self.server.keys:
            raise Refusal(400, "ExpiredToken")
        amazons = {name.lower() for name in self.headers if name.lower().startswith("x-amz-")}
        if signature != self.signature(scope, signed) or not amazons <= set(signed.split(";")):
            raise Refusal(403, "SignatureDoesNotMatch")

    def signature(self, scope, signed):
        """Amazon's Signature Version 4."""
        query = "&".join(f"{quote(name, '')}={quote(value, '')}" for name, value in sorted(self.query.items()))
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in signed.split(";"))
        path = quote(unquote(urlsplit(self.path).path))
        request = "\n".join([self.command, path, query, headers, signed, hashlib.sha256(self.body).hexdigest()])
        digest = hashlib.sha256(request.encode()).hexdigest()
        key = f"AWS4{self.server.keys[self.login]}".encode()
        for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}"]:
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex()

    def stored(self):
        if self.key in self.server.objects:
            return self.server.objects[self.key]
        raise Refusal(404, "NoSuchKey") if self.server.may_list else Refusal(403, "AccessDenied")

    def read(self):
        stored = self.stored()
        if self.server.cache is not None:
            stored = self.server.cache.setdefault(self.path, stored)
        headers = stored.headers | {"ETag": stored.etag, "x-goog-generation": stored.generation}
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        if not last or (not first and self.server.ignores_suffix_ranges):
            return 200, headers, stored.body
        size = len(stored.body)
        start, end = (int(first), min(int(last) + 1, size)) if first else (max(size - int(last), 0), size)
        if start >= size:
            raise Refusal(416, "InvalidRange")
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, stored.body[start:end]

    def store(self):
        cloud, headers = self.server, {name.lower(): value for name, value in self.headers.items()}
        old = cloud.objects.get(self.key)
        if "if-match" in headers and headers["if-match"] != self.stored().etag:
            raise Refusal(412, "PreconditionFailed")
        generation = old.generation if old else 0
        if ("if-none-match" in headers and old) or (
            int(headers.get("x-goog-if-generation-match", generation)) != generation
        ):
            raise Refusal(412, "PreconditionFailed")
        acl = self.requested_acl(headers)
        if acl and cloud.refuses_acls:
            raise Refusal(403, "AccessDenied")
        kept = {name: value for name, value in headers.items() if STORED_HEADERS.fullmatch(name)}
        stored = cloud.put(self.key, self.body, kept, acl)
        return 200, {"ETag": stored.etag, "x-goog-generation": stored.generation}, b""

    @staticmethod
    def requested_acl(headers):
        if headers.get("x-goog-acl") == "public-read":
            return GOOGLE_OWNER + GOOGLE_PUBLIC
        if headers.get("x-amz-acl") == "public-read":
            return {("FULL_CONTROL", 'id="me"'), ("READ", EVERYBODY)}
        return {
            (name.removeprefix("x-amz-grant-").upper().replace("-", "_"), grantee)
            for name, value in headers.items()
            if name.startswith("x-amz-grant-")
            for grantee in value.split(", ")
        }

    def acl(self):
        stored = self.stored()
        if self.command == "PUT":
            if int(self.query["generation"]) != stored.generation:
                raise Refusal(404, "NoSuchKey")
            stored.acl = re.search("<Entries>(.*)</Entries>", self.body.decode())[1]
            return 200, {}, b""
        owner = "<Owner><ID>me</ID></Owner>"
        if self.server.is_google:
            return 200, {}, f"<AccessControlList>{owner}<Entries>{stored.acl}</Entries></AccessControlList>".encode()
        grants = ""
        for permission, grantee in sorted(stored.acl):
            kind, name = grantee.replace('"', "").split("=")
            attributes = 'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="Group"'
            who = f"<Grantee {attributes}><{kind.upper()}>{name}</{kind.upper()}></Grantee>"
            grants += f"<Grant>{who}<Permission>{permission}</Permission></Grant>"
        policy = f"<AccessControlPolicy>{owner}<AccessControlList>{grants}</AccessControlList></AccessControlPolicy>"
        return 200, {}, policy.encode()

    def listing(self):
        if not self.server.may_list:
            raise Refusal(403, "AccessDenied")
        prefix = self.query.get("prefix", "")
        entries = set()
        for key in self.server.objects:
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if not key.startswith(prefix):
                continue
            if slash and "delimiter" in self.query:
                entries.add(f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>")
            else:
                entries.add(f"<Contents><Key>{escape(key)}</Key></Contents>")
        return 200, {}, f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()
