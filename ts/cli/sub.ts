// `weftnet sub`: prints a feed, one line for each message.
import { isUtf8 } from 'node:buffer'
import { printable } from '../common/printable'
import { type Gap, type Publication, Subscriber, type TopicFilter, type WeftError } from '../index'
import { dialOptions, explain, type PeerOptions, UsageError } from './connecting'
import { formatJson } from './json'
import { printLines } from './terminal'

/** A number may be meant as a name or as an id, so it is both. */
function filtersOf(word: string): TopicFilter[] {
  if (word.endsWith('*')) return [{ prefix: word.slice(0, -1) }]
  const digits = /^(\d+|0x[\da-f]+)n?$/i.exec(word.replace(/(?<=\w)_(?=\w)/g, ''))?.[1]
  return digits !== undefined && BigInt(digits) < 2n ** 64n ? [word, BigInt(digits)] : [word]
}

/** Says how a word was taken, since a mistyped id or prefix is a name that nobody publishes. */
function describe(word: string): string {
  const [first, id] = filtersOf(word)
  if (typeof first === 'object') return `names that begin with ${JSON.stringify(first.prefix)}`
  return `${id === undefined ? '' : `the id ${id} and `}the name ${JSON.stringify(first)}`
}

function asText({ topic, data }: Publication): string {
  const isText = isUtf8(data) && !data.includes(0)
  return `${printable(`${topic}`)}\t${isText ? printable(`${data}`) : `0x${data.toString('hex')}`}`
}

function asJson({ topic, data, gap }: Publication): string {
  return formatJson({ topic, ...(isUtf8(data) ? { text: `${data}` } : { base64: data.toString('base64') }), gap })
}

function reportGap({ cause, count }: Gap): void {
  if (cause === 'disconnected') console.error('lost the publisher; messages may be missed until it is back')
  else console.error(`missed ${count} messages${cause === 'slow' ? '' : ' that were too large'}`)
}

export async function sub(
  peerOptions: PeerOptions,
  words: string[],
  flags: { json: boolean; wait: boolean },
): Promise<void> {
  if (words.length === 0) throw new UsageError("sub needs a topic; '*' is every named one")
  const subscriber = await Subscriber.connect(peerOptions.addresses, dialOptions(peerOptions)).catch(
    (error: WeftError) => {
      throw explain(error, peerOptions.secret)
    },
  )
  // Someone who only takes a look must not slow the feed for everyone.
  const subscription = await subscriber.subscribe(words.flatMap(filtersOf), { whenSlow: flags.wait ? 'wait' : 'drop' })
  subscription.on('gap', reportGap)
  subscriber.on('connect', () => console.error('the publisher is back'))
  console.error(`subscribed to ${printable(words.map(describe).join('; '))}`)
  async function* lines(): AsyncGenerator<string> {
    for await (const publication of subscription) yield flags.json ? asJson(publication) : asText(publication)
  }
  await printLines(lines())
  await subscriber.close()
}
