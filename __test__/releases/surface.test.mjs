// Every declaration that release 1 exported is still there, as api-extractor reads the two packages.
import { readFileSync } from 'node:fs'
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { release1 } from '../helpers/release-1.mjs'

/** What callers build themselves, so that a new member must be optional. */
const BUILT_BY_CALLERS = /^weftnet!(\w+Options|Deadline|PoolSize|Address)#/

/** Each exported declaration and member, by its reference. */
function surfaceOf(folder) {
  const apiJsonFilePath = `${folder}target/weftnet.api.json`
  const compilerOptions = { module: 'node16', lib: ['es2023', 'esnext.disposable'], types: ['node'], strict: true }
  const config = ExtractorConfig.prepare({
    configObjectFullPath: undefined,
    packageJsonFullPath: `${folder}package.json`,
    configObject: {
      projectFolder: folder,
      mainEntryPointFilePath: `${folder}dist/index.d.ts`,
      compiler: { overrideTsconfig: { compilerOptions, files: [`${folder}dist/index.d.ts`] } },
      docModel: { enabled: true, apiJsonFilePath },
    },
  })
  if (!Extractor.invoke(config, { messageCallback: (message) => (message.handled = true) }).succeeded)
    throw new Error(`api-extractor cannot read ${folder}`)
  const surface = new Map()
  const visit = ({ canonicalReference, excerptTokens, isOptional, members = [] }) => {
    const text = excerptTokens?.map((token) => token.text).join('')
    if (text)
      surface.set(canonicalReference.replace(/:member\(1\)$/, ':member'), {
        text: text.replace(/\s+/g, ' '),
        isOptional,
      })
    members.forEach(visit)
  }
  visit(JSON.parse(readFileSync(apiJsonFilePath, 'utf8')))
  return surface
}

function essence(text) {
  return (
    text
      // An optional value may come to accept `undefined`. For that, an optional method must be written as a property.
      .replaceAll(' | undefined', '')
      .replace(/^(\w+)\?: \{ \1(.*); \}\['\1'\]/, '$1?$2')
      // Beside `string & {}`, which takes any string, literals are only what an editor suggests.
      .replace(/('\w+' \| )+\(string & \{\}\)/, 'string')
  )
}

/** The library builds the objects in these, so they may gain fields. */
const GIVEN_TO_CALLERS = /^(rails|admit\?)[:(]/

function withoutNewFields(old, current) {
  return current.replace(/ (\w+)\??: [\w |]+;/g, (field, name) => (old.includes(` ${name}: `) ? field : ''))
}

function keeps(old, declared) {
  const current = GIVEN_TO_CALLERS.test(old) ? withoutNewFields(old, declared) : declared
  // There may be more codes.
  if (old.startsWith('export type ErrorCode ')) return old.match(/'\w+'/g).every((code) => current.includes(code))
  return essence(old) === essence(current) && current.split('undefined').length >= old.split('undefined').length
}

function breaks(old, current) {
  const found = []
  for (const [name, { text }] of old) {
    if (!current.has(name)) found.push(`${name} is gone`)
    else if (!keeps(text, current.get(name).text)) found.push(`${name} was ${text} and is ${current.get(name).text}`)
  }
  for (const [name, { isOptional }] of current) {
    const owner = name.match(BUILT_BY_CALLERS)?.[1]
    if (old.has(`weftnet!${owner}:interface`) && !old.has(name) && !isOptional) found.push(`${name} is required`)
  }
  return found
}

const [old, current] = [surfaceOf(release1), surfaceOf(root)]

test('the TypeScript surface keeps all of release 1', (t) => {
  t.true(old.size > 150, `${old.size} declarations`)
  t.deepEqual(breaks(old, current), [])
})

test('a removal, a changed signature, a narrowed type, a renamed field and a required option are each caught', (t) => {
  const broken = new Map(old)
  broken.delete('weftnet!Connection#flush:member')
  broken.set('weftnet!allocate:function(1)', { text: 'export declare function allocate(byteLength: bigint): Region;' })
  broken.set('weftnet!ListenOptions#backlog:member', { text: 'backlog: number;', isOptional: false })
  broken.set('weftnet!ManagerOptions#provider:member', { text: "provider?: 'auto' | 'tcp' | 'verbs';" })
  const rails = 'weftnet!ConnectionStats#rails:member'
  broken.set(rails, { text: old.get(rails).text.replace(' up: boolean;', ' isUp: boolean;') })
  t.is(breaks(old, broken).length, 5)
})
