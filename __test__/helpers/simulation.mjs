// Links and a clock for the rules of calls and topics, in memory. A seed decides what happens next.
import { seeded } from './fabric.mjs'

export const SEEDS = Number(process.env.WEFTNET_RULE_SEEDS ?? 40)

class SimulatedLink {
  remoteAddress = { host: 'simulated', port: 0, provider: 'none' }
  /** Set these two before the first step. */
  peer
  multiplexer
  isFrozen = false
  isInOutage = false
  hasEnded = false
  /** How long each 256 KiB takes to cross. */
  msPerPart = 0
  /** When the next message can arrive. */
  readyAt = 0
  #moved = 0
  #world
  #capacity
  #inFlight = []
  #waiting = []
  #state = 'open'

  constructor(world) {
    this.#world = world
    this.#capacity = [1, 4, 1000][world.random(3)]
  }

  trySend(parts, tag) {
    if (this.hasEnded || this.#waiting.length > 0 || this.#inFlight.length >= this.#capacity) return false
    this.#put(parts, tag)
    return true
  }

  /** It reads the parts as late as a connection may. */
  send(parts, tag, done) {
    if (this.#state === 'closed') this.soon(done)
    else this.#waiting.push({ parts, tag, done })
  }

  sendZeroCopy(parts, tag, done) {
    this.send(parts, tag, done)
  }

  #put(parts, tag) {
    const data = Buffer.allocUnsafeSlow(parts.reduce((size, part) => size + part.length, 0))
    if (data.length > 1 << 20) throw new Error(`a message has ${data.length} bytes`)
    data.set(Buffer.concat(parts))
    this.#inFlight.push([data, tag])
  }

  isRegion(view) {
    return view.length % 2 === 1
  }

  allocate(length) {
    return Buffer.allocUnsafeSlow(length)
  }

  get hasUnread() {
    return this.peer.#inFlight.length > 0 && this.peer.canStep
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

  yieldToPromises() {}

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
      for (const { done } of this.#waiting.splice(0)) done()
      this.multiplexer.handleClose(error)
    })
  }

  get canStep() {
    if (this.isFrozen || this.isInOutage) return false
    return this.#inFlight.length + this.#waiting.length > 0 || this.#state === 'closing'
  }

  step() {
    if (this.#inFlight.length > 0) {
      const [data, tag] = this.#inFlight.shift()
      this.#moved++
      this.readyAt = this.#world.clock.now() + this.msPerPart * Math.min(1, data.length / 2 ** 18)
      this.peer.multiplexer.handleMessage(data, tag)
    } else if (this.#waiting.length > 0) {
      const { parts, tag, done } = this.#waiting.shift()
      this.#put(parts, tag)
      done()
    } else {
      for (const link of [this, this.peer]) link.#end(undefined)
    }
  }
}

export class World {
  links = new Set()
  violations = []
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
    for (let [steps, hasSettled] = [0, false]; this.#time < end; steps++) {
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
        this.#time += 0.01
        this.pick(ready).step()
      } else if (!hasSettled) {
        // Methods hand their turns on in ticks, and time must not pass meanwhile.
        await new Promise(setImmediate)
        hasSettled = true
        continue
      } else if (nextAt === Infinity) {
        return
      } else {
        this.#time = Math.min(nextAt, end)
      }
      hasSettled = false
    }
  }
}
