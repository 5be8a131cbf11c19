// Links and a clock for the rules of calls and topics, in memory. A seed decides what happens next.
import { copyOf } from '../../dist/common/buffers.js'
import { seeded } from './fabric.mjs'

export const SEEDS = Number(process.env.WEFTNET_RULE_SEEDS ?? 40)

const PAGE_BYTES = 256 << 10

/** Each frame that arrives has memory of its own. */
const join = (parts) => copyOf(Buffer.concat(parts))

export class SimulatedStager {
  /** How many staged messages have not been freed. */
  held = 0

  stage(parts) {
    let bytes = join(parts)
    this.held++
    const free = () => {
      if (bytes) this.held--
      bytes = undefined
    }
    return { read: () => bytes, copyTo: (target) => target.set(bytes), free }
  }
}

/** One end of a connection, as `Link` in ts/channels/link.ts describes it. */
class SimulatedLink {
  remoteAddress = { host: 'simulated', port: 0, provider: 'none' }
  /** Set these two before the first step. */
  peer
  multiplexer
  isFrozen = false
  isInOutage = false
  isPaused = false
  hasEnded = false
  /** How many small frames can have left and not have arrived. */
  capacity
  /** How long a whole page takes to cross. */
  msPerPage = 0
  /** When the next page can cross. */
  readyAt = 0
  #moved = 0
  #world
  #inFlight = []
  /** The frames that have not wholly left, in the order in which they were sent. */
  #queued = []
  /** The tickets that the outbox has yet to be given. */
  #sent = []
  #state = 'open'

  constructor(world) {
    this.#world = world
    this.stager = world.stager
    this.capacity = world.pick([1, 4, 1000])
    this.sharesMemory = world.random(2) === 0
  }

  tryPack(tag, parts) {
    const hasRoom = !this.hasEnded && this.#inFlight.length < this.capacity
    const data = join([parts].flat())
    if (hasRoom) this.#inFlight.push({ data, tag, pageBytes: data.length })
    return hasRoom
  }

  send(channel, tag, ticket, body) {
    if (this.firstUnsent(channel) === Infinity && !body.isLarge && this.tryPack(tag, body.parts)) return true
    this.#queued.push({ channel, tag, ticket, parts: this.#take(body), unsent: body.length })
    return false
  }

  /** Lent parts are read as late as a connection may, which shows up a body that is released too soon. */
  #take(body) {
    if (!body.isLarge) return [join(body.parts)]
    return body.lent.length > 0 ? body.parts : [body.stageIn(this.stager).read()]
  }

  firstUnsent(channel) {
    return this.#queued.find((frame) => frame.channel === channel)?.ticket ?? Infinity
  }

  withdraw(channel) {
    const first = this.firstUnsent(channel)
    for (const frame of this.#queued) if (frame.channel === channel) this.#noteSent(frame.ticket)
    this.#queued = this.#queued.filter((frame) => frame.channel !== channel)
    return first
  }

  /** The outbox may hear of a frame only after the peer has answered it. */
  #noteSent(ticket) {
    const delayMs = this.#world.stepMs * this.#world.pick([0, 0, 5])
    if (this.#sent.push(ticket) === 1) this.#world.clock.after(delayMs, () => this.#reportSent())
  }

  #reportSent() {
    if (this.#sent.length > 0) this.multiplexer.outbox.handleSent(this.#sent.splice(0))
  }

  get hasUnread() {
    return this.peer.#inFlight.length > 0 && this.peer.canStep
  }

  get arrivedAt() {
    return this.#world.clock.now()
  }

  setPaused(isPaused) {
    this.isPaused = isPaused
  }

  measureProgress() {
    if (this.isInOutage) this.#moved++
    return { count: this.#moved + this.peer.#moved, msToNoticeOutage: 0 }
  }

  /** Nothing moves either way for so long, and then the link resumes. */
  interrupt(ms) {
    this.isInOutage = this.peer.isInOutage = true
    this.#world.clock.after(ms, () => {
      this.isInOutage = this.peer.isInOutage = false
    })
  }

  checkEnded() {
    this.hasEnded = this.#state === 'closed'
  }

  pause() {
    return this.#world.random(20) === 0 ? this.#world.sleep(0) : undefined
  }

  cork() {}

  soon(action) {
    this.#world.clock.after(0, action)
  }

  close() {
    if (this.#state === 'open') this.#state = 'closing'
  }

  destroy(reason) {
    if (reason.code === 'ERR_PROTOCOL') this.#world.violations.push(reason.message)
    for (const link of [this, this.peer]) link.#end(reason)
  }

  #end(error) {
    if (this.#state === 'closed') return
    this.#state = 'closed'
    this.#world.links.delete(this)
    this.soon(() => {
      this.#reportSent()
      this.multiplexer.handleClose(error)
    })
  }

  get canStep() {
    if (this.isFrozen || this.isInOutage || this.peer.isPaused) return false
    return this.#inFlight.length + this.#queued.length > 0 || this.#state === 'closing'
  }

  step() {
    if (this.#inFlight.length > 0) {
      const { data, tag, pageBytes } = this.#inFlight.shift()
      this.#cross(pageBytes)
      this.peer.multiplexer.handleMessage(data, tag)
    } else if (this.#queued.length > 0) {
      this.#cutPage()
    } else {
      for (const link of [this, this.peer]) link.#end(undefined)
    }
  }

  /** Pages go to the oldest frame or to any other channel, so channels overtake each other. */
  #cutPage() {
    const { channel } = this.#world.random(2) === 0 ? this.#queued[0] : this.#world.pick(this.#queued)
    const index = this.#queued.findIndex((frame) => frame.channel === channel)
    const frame = this.#queued[index]
    if (frame.unsent > PAGE_BYTES) {
      frame.unsent -= PAGE_BYTES
      this.#cross(PAGE_BYTES)
      return
    }
    this.#queued.splice(index, 1)
    this.#inFlight.push({ data: join(frame.parts), tag: frame.tag, pageBytes: frame.unsent })
    this.#noteSent(frame.ticket)
  }

  #cross(bytes) {
    this.#moved++
    this.readyAt = this.#world.clock.now() + (this.msPerPage * bytes) / PAGE_BYTES
  }
}

export class World {
  links = new Set()
  violations = []
  stager = new SimulatedStager()
  /** How long each step of a link takes. */
  stepMs = 0.01
  #time = 0
  #timers = new Set()
  clock = {
    now: () => this.#time,
    after: (ms, action) => {
      const timer = { at: this.#time + ms, action }
      this.#timers.add(timer)
      return () => this.#timers.delete(timer)
    },
  }

  constructor(seed) {
    this.random = seeded(seed)
  }

  pick(choices) {
    return choices[this.random(choices.length)]
  }

  sleep(ms) {
    return new Promise((resolve) => this.clock.after(ms, resolve))
  }

  /** Each end gets a link, and returns its session. */
  connect(...ends) {
    const links = ends.map(() => new SimulatedLink(this))
    return links.map((link, index) => {
      this.links.add(link)
      link.peer = links[1 - index]
      const session = ends[index](link)
      link.multiplexer = session.multiplexer
      return session
    })
  }

  /** The whole process stands still for so long. Afterwards its timers are due before anything has been read. */
  pause(ms) {
    this.#time += ms
  }

  /** Runs until nothing is left to happen, or for so long. */
  async run(ms = Infinity) {
    const end = this.#time + ms
    for (let [steps, hasSettled] = [0, false]; this.#time <= end; steps++) {
      if (steps === 300_000) throw new Error('it never comes to rest')
      await new Promise(process.nextTick)
      const movable = [...this.links].filter((link) => link.canStep)
      const ready = movable.filter((link) => link.readyAt <= this.#time)
      const timer = [...this.#timers].reduce((first, next) => (first?.at <= next.at ? first : next), undefined)
      const nextAt = Math.min(timer?.at ?? Infinity, ...movable.map((link) => link.readyAt))
      if (timer?.at <= this.#time) {
        this.#timers.delete(timer)
        timer.action()
      } else if (ready.length > 0) {
        this.#time += this.stepMs
        this.pick(ready).step()
      } else if (!hasSettled) {
        // Methods hand their turns on in ticks, and time must not pass meanwhile.
        await new Promise(setImmediate)
        hasSettled = true
        continue
      } else if (nextAt === Infinity || this.#time === end) {
        return
      } else {
        this.#time = Math.min(nextAt, end)
      }
      hasSettled = false
    }
  }
}
