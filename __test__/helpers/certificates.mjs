// Makes certificates as people do, with the openssl command.
import { execFileSync } from 'node:child_process'
import { sign, X509Certificate } from 'node:crypto'
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'

const folder = mkdtempSync(`${tmpdir()}/weftnet-certificates-`)
process.on('exit', () => rmSync(folder, { recursive: true }))
export const openssl = (line, input) =>
  `${execFileSync('openssl', line.split(/ +/), { cwd: folder, input, stdio: 'pipe' })}`

const curve = (name) => `ec -pkeyopt ec_paramgen_curve:${name}`
/** Any other name of a key goes to `-newkey` as it is. */
const KEYS = { ec: curve('P-256'), p384: curve('P-384'), p521: curve('P-521'), rsa: 'rsa:2048' }
export const LOCAL = 'subjectAltName=DNS:localhost,IP:127.0.0.1,IP:127.0.0.2'
const SIGNING =
  '[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\npolicy=any\ndefault_md=default\n'

function saved(name) {
  const [certFile, keyFile] = [`${folder}/${name}.pem`, `${folder}/${name}.key`]
  return { name, certFile, keyFile, cert: readFileSync(certFile, 'utf8'), key: readFileSync(keyFile, 'utf8') }
}

/** It can sign others, or serve as it is. */
export function selfSigned(name, key = 'ec') {
  openssl(
    `req -x509 -newkey ${KEYS[key] ?? key} -nodes -keyout ${name}.key -out ${name}.pem -subj /CN=${name} -addext ${LOCAL}`,
  )
  return saved(name)
}

/** The fields of a DER sequence, each with its tag and length. */
function fieldsOf(sequence) {
  const headerAt = (at) => 2 + (sequence[at + 1] & 0x80 ? sequence[at + 1] & 0x7f : 0)
  const fields = []
  for (let at = headerAt(0); at < sequence.length; at += fields.at(-1).length) {
    const length = headerAt(at) === 2 ? sequence[at + 1] : sequence.readUIntBE(at + 2, headerAt(at) - 2)
    fields.push(sequence.subarray(at, at + headerAt(at) + length))
  }
  return fields
}

function encoded(tag, ...parts) {
  const { length } = Buffer.concat(parts)
  const size = length < 128 ? [length] : length < 256 ? [0x81, length] : [0x82, length >> 8, length & 255]
  return Buffer.concat([Buffer.of(tag, ...size), ...parts])
}

/** Newer `openssl ca` makes only version 3, so this drops the version and the extensions, and signs the rest again. */
function asVersion1(cert, signerKey) {
  const [content, algorithm] = fieldsOf(new X509Certificate(cert).raw)
  const bare = encoded(0x30, ...fieldsOf(content).slice(1, -1))
  const signature = encoded(0x03, Buffer.of(0), sign('sha256', bare, signerKey))
  return `${new X509Certificate(encoded(0x30, bare, algorithm, signature))}`
}

/**
 * With no `by`, the certificate signs itself. With `renews`, it has that certificate's subject and key. `signing` is further
 * arguments for `openssl ca`.
 */
export function signed(name, by, options = {}) {
  const { key = 'ec', extensions = LOCAL, digest = 'default', years = [2020, 2120], renews, signing = '' } = options
  writeFileSync(`${folder}/index`, '')
  writeFileSync(`${folder}/signing.cnf`, `${SIGNING}[any]\ncommonName=supplied\n[added]\n${extensions}\n`)
  if (renews) writeFileSync(`${folder}/${name}.key`, renews.key)
  const keying = renews ? '-key' : `-newkey ${KEYS[key] ?? key} -nodes -keyout`
  openssl(`req -new ${keying} ${name}.key -out ${name}.csr -subj /CN=${options.subject ?? renews?.name ?? name}`)
  const dates = `-startdate ${years[0]}0101000000Z -enddate ${years[1]}0101000000Z`
  const signer = by ? `-cert ${by.name}.pem -keyfile ${by.name}.key` : `-selfsign -keyfile ${name}.key`
  openssl(
    `ca -batch -notext -config signing.cnf -extensions added -md ${digest} ${signing} ${signer} ${dates} -in ${name}.csr -out ${name}.pem`,
  )
  if (options.isVersion1) writeFileSync(`${folder}/${name}.pem`, asVersion1(saved(name).cert, (by ?? saved(name)).key))
  return saved(name)
}

export const identity = ({ cert, key }) => ({ cert, key })
