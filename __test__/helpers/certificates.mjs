// Makes certificates as people do, with the openssl command.
import { execFileSync } from 'node:child_process'
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'

const folder = mkdtempSync(`${tmpdir()}/weftnet-certificates-`)
process.on('exit', () => rmSync(folder, { recursive: true }))
export const openssl = (line, input) =>
  `${execFileSync('openssl', line.split(' '), { cwd: folder, input, stdio: 'pipe' })}`

const KEYS = { ec: 'ec -pkeyopt ec_paramgen_curve:P-256', rsa: 'rsa:2048', ed25519: 'ed25519' }
const LOCAL = 'subjectAltName=DNS:localhost,IP:127.0.0.1,IP:127.0.0.2'
const SIGNING =
  '[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\npolicy=any\ndefault_md=default\n'

function saved(name) {
  const [certFile, keyFile] = [`${folder}/${name}.pem`, `${folder}/${name}.key`]
  return { name, certFile, keyFile, cert: readFileSync(certFile, 'utf8'), key: readFileSync(keyFile, 'utf8') }
}

/** It can sign others, or serve as it is. */
export function selfSigned(name, key = 'ec') {
  openssl(
    `req -x509 -newkey ${KEYS[key]} -nodes -keyout ${name}.key -out ${name}.pem -subj /CN=${name} -addext ${LOCAL}`,
  )
  return saved(name)
}

export function signed(name, by, { key = 'ec', extensions = LOCAL, digest = 'default', years = [2020, 2120] } = {}) {
  writeFileSync(`${folder}/index`, '')
  writeFileSync(`${folder}/signing.cnf`, `${SIGNING}[any]\ncommonName=supplied\n[added]\n${extensions}\n`)
  openssl(`req -new -newkey ${KEYS[key]} -nodes -keyout ${name}.key -out ${name}.csr -subj /CN=${name}`)
  const dates = `-startdate ${years[0]}0101000000Z -enddate ${years[1]}0101000000Z`
  const signer = `-cert ${by.name}.pem -keyfile ${by.name}.key`
  openssl(
    `ca -batch -config signing.cnf -extensions added -md ${digest} ${signer} ${dates} -in ${name}.csr -out ${name}.pem`,
  )
  return saved(name)
}

export const identity = ({ cert, key }) => ({ cert, key })
